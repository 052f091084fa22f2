"""Gated DeltaNet: linear attention whose recurrent state is updated by the gated delta rule."""
