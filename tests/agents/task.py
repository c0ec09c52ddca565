"""What every agent is given: a question, a tool and the type of its answer."""

from pydantic import BaseModel

MODEL, KEY = "default", "unused"

QUESTION = "One basket holds 20 apples, and another holds 22. Use your tool, and say how many apples there are in all."
CODE_QUESTION = "One basket holds 20 apples, and another holds 22. Write some Python that counts the apples in both."


def add(a: int, b: int) -> str:
    """Adds two numbers.

    Args:
        a: The first number.
        b: The second number.
    """
    return f"The tool has added the two numbers that you gave it, and has checked its work twice. Their sum is {a + b}."


class Answer(BaseModel):
    """The number of apples."""

    total: int
