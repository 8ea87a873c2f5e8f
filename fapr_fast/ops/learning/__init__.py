"""CPU kernels with gradients, for the stock layers of a network that is being trained."""
