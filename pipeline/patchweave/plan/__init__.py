"""Pure decisions: header facts and settings in; frame times, grids and token counts out."""
