"""A torch.compile backend that runs unmodified models on generated int4, int8 and fp8 kernels."""
