"""Local folders and object stores behind one set of functions."""
