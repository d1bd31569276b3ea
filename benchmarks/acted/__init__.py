"""A data-centre GPU that acts like a gaming PC. Nothing about the GPU itself is changed."""
