"""Expert parallelism: each rank owns some of the experts, and tokens are sent to them at the latent width."""
