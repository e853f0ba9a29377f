"""Users' datasets in, one stream of samples out."""
