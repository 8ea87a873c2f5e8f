"""The method of the paper: three gated specialists, their routers and the rollback."""
