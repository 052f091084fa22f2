"""The layers that models are built from. Each holds its weights and its planned kernel."""
