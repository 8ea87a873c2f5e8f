"""Finding the mask and the taps inside a model."""
