"""LangChain's agent, on langchain-openai."""

from langchain.agents import create_agent
from langchain.agents.structured_output import ProviderStrategy
from langchain_openai import ChatOpenAI

from tests.agents.task import KEY, MODEL, QUESTION, Answer, add

INPUT = {"messages": [{"role": "user", "content": QUESTION}]}


def _model(url, **options):
    return ChatOpenAI(model=MODEL, base_url=f"{url}/v1", api_key=KEY, **options)


def prose(url):
    return create_agent(_model(url), [add]).invoke(INPUT)["messages"][-1].text


def typed(url):
    return create_agent(_model(url), [add], response_format=Answer).invoke(INPUT)["structured_response"]


def typed_stream(url):
    agent = create_agent(_model(url), [add], response_format=Answer)
    states = [state for mode, state in agent.stream(INPUT, stream_mode=["messages", "values"]) if mode == "values"]
    return states[-1]["structured_response"]


def typed_native(url):
    agent = create_agent(_model(url), [add], response_format=ProviderStrategy(Answer))
    return agent.invoke(INPUT)["structured_response"]


def typed_responses(url):
    agent = create_agent(_model(url, use_responses_api=True), [add], response_format=Answer)
    return agent.invoke(INPUT)["structured_response"]


def typed_by_hand(url):
    """A loop with only langchain-openai's own calls."""
    model, messages = _model(url), [*INPUT["messages"]]
    reply = model.bind_tools([add], strict=True).invoke(messages)
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": add(**call["args"])} for call in reply.tool_calls
    ]
    return model.with_structured_output(Answer, tools=[add], strict=True).invoke([*messages, reply, *results])
