"""Which samples make each batch of an epoch."""

from shmres.loader.orders.gathered import GatheredOrder
from shmres.loader.orders.order import Order, Ticket
from shmres.loader.orders.sampled import SampledOrder
from shmres.loader.orders.seeded import RecordOrder, SeededOrder
from shmres.loader.plan import Plan
from shmres.loader.position import Position

__all__ = ["GatheredOrder", "Order", "SampledOrder", "SeededOrder", "Ticket", "order_for"]


def order_for(plan: Plan, position: Position, seed: int) -> Order:
    """An epoch that has begun is finished in the order that it was begun in."""
    cls: type[Order] = SeededOrder
    if position.sampler is not None if position.is_begun else not plan.has_own_order:
        cls = SampledOrder
    elif plan.gathers:
        cls = GatheredOrder
    elif plan.pool_size or not plan.source.takes_keys:
        cls = Order
    elif plan.source.has_records and not plan.deterministic:
        cls = RecordOrder
    return cls(plan, position, seed)
