"""U-KAN, and the networks that `train-base` builds."""
