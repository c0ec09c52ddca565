"""verl loads this file by its path."""

from verl.tools.function_tool import function_tool

from tests.trainers.policy import add

function_tool(add)
