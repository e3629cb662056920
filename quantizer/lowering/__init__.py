"""Graph passes, layout tracking and window geometry that several file formats share."""
