"""A data-centre card that acts like a gaming PC. Nothing about the card itself is changed."""
