"""smolagents' two agents. Both send a reply back as text, with its calls written out."""

from smolagents import CodeAgent, OpenAIModel, ToolCallingAgent, tool

from tests.agents.task import CODE_QUESTION, KEY, MODEL, QUESTION, add


def _model(url):
    return OpenAIModel(MODEL, api_base=f"{url}/v1", api_key=KEY)


@tool
def final_answer(answer: int) -> int:
    """Gives the number of apples.

    Args:
        answer: The number.
    """
    return answer


def typed(url):
    return ToolCallingAgent([tool(add), final_answer], _model(url)).run(QUESTION)


def code(url):
    return CodeAgent([tool(add)], _model(url)).run(CODE_QUESTION)


def typed_code(url):
    return CodeAgent([tool(add)], _model(url), use_structured_outputs_internally=True).run(CODE_QUESTION)
