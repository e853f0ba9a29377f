"""Settings: what is written, how sources are read, and how the job runs."""
