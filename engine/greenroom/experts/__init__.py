"""Expert offloading: the slots of the expert cache, the host copies in RAM, and the transfers between them."""
