"""Downloads the CUDA build of torch, which is too large for the Windows installer."""
