"""The environment of the recipe `agent`: a shop's two tools, and a user who asks a second question.

The model must find a customer's order, and then look up its price by the id that the first call gave.
"""

import random
import re
from typing import Any

Message = dict[str, Any]


class Shop:
    def reset(self, customer_id: str, **row: Any) -> None:
        numbers = random.Random(customer_id)
        self.customer = customer_id
        self.order_id = numbers.randrange(1000, 10_000)
        self.price = numbers.randrange(100, 1000)
        self.has_asked_price = False
        self.last_answer = ""

    def find_order(self, customer: str) -> dict[str, int]:
        """Finds the id of a customer's order.

        Args:
            customer: The customer's name.
        """
        if customer != self.customer:
            raise LookupError(f"there is no customer {customer}")
        return {"order_id": self.order_id}

    def get_price(self, order_id: int) -> dict[str, int]:
        """Gets the price of an order, in dollars.

        Args:
            order_id: The order's id.
        """
        if order_id != self.order_id:
            raise LookupError(f"there is no order {order_id}")
        return {"price": self.price}

    def reply(self, messages: list[Message]) -> list[Message] | None:
        if self.has_asked_price:
            self.last_answer = messages[-1]["content"]
            return None
        self.has_asked_price = True
        return [{"role": "user", "content": "What is the price of that order?"}]

    def get_reward(self) -> float:
        """An episode succeeds if its last answer has the price."""
        return float(str(self.price) in re.findall(r"\d+", self.last_answer))
