"""Expert parallelism: each rank has some experts, and tokens travel to them in the latent width."""
