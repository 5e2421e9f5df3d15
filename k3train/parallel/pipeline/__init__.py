"""Pipeline parallelism. A pipeline of one stage is plain gradient accumulation, so every run goes through here."""
