"""What the backends share: their protocol, the linker, packed weights and the shape function."""
