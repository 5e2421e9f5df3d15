"""The operators in Triton. Each module has the functions of its PyTorch form, under the same names and signatures."""
