from turnout.multimodal.memory import (
    BudgetError,
    BudgetFullError,
    MemoryAccount,
    MemoryBudget,
    OverBudgetError,
    memory_account,
    reserve_memory,
)

__all__ = [
    "BudgetError",
    "BudgetFullError",
    "MemoryAccount",
    "MemoryBudget",
    "OverBudgetError",
    "memory_account",
    "reserve_memory",
]
