"""What is known of each processor: its instructions, and the costs that its kernels are tuned by."""
