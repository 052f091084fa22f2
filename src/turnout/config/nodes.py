"""The flags with which `turnout serve` splits a model over several machines, as vLLM names them."""

from dataclasses import dataclass

from turnout.config.settings import check_settings, setting

_GROUP = "several machines (run the same command on each, with its own --node-rank)"


@dataclass(frozen=True, kw_only=True)
class NodeConfig:
    """One machine's place among those that share the tensor-parallel ranks."""

    nnodes: int = setting(1, "the number of machines", group=_GROUP, minimum=1, aliases=("-n",))
    node_rank: int = setting(
        0, "this machine's number; 0 serves HTTP", group=_GROUP, minimum=0, aliases=("-r",)
    )
    master_addr: str = setting(
        "127.0.0.1", "the address of machine 0", group=_GROUP, metavar="HOST"
    )
    master_port: int = setting(
        29501, "its port for the other machines", group=_GROUP, minimum=1, maximum=65535
    )
    # vLLM needs this on the other machines. Here they never serve HTTP.
    headless: bool = setting(False)

    def __post_init__(self) -> None:
        check_settings(self)
        if not self.master_addr:
            raise ValueError("master_addr is empty")
        if self.node_rank >= self.nnodes:
            raise ValueError(f"node_rank {self.node_rank} must be below nnodes ({self.nnodes})")
        if self.headless and self.node_rank == 0:
            raise ValueError("headless needs a node_rank above 0, since machine 0 serves HTTP")

    def check_divides(self, tensor_parallel_size: int) -> None:
        """Raises ValueError unless every machine gets the same number of ranks."""
        if tensor_parallel_size % self.nnodes:
            raise ValueError(
                f"tensor_parallel_size ({tensor_parallel_size}) counts the ranks of all machines, "
                f"so it must be a multiple of nnodes ({self.nnodes})"
            )
