"""Pydantic AI, on each of the three APIs."""

from pydantic_ai import Agent, NativeOutput
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from tests.agents.task import KEY, MODEL, QUESTION, Answer, add


def _openai(url, api=OpenAIChatModel):
    return api(MODEL, provider=OpenAIProvider(base_url=f"{url}/v1", api_key=KEY))


def _run(model, **options):
    return Agent(model, tools=[add], **options).run_sync(QUESTION).output


def prose(url):
    return _run(_openai(url))


def typed(url):
    return _run(_openai(url), output_type=Answer)


def typed_stream(url):
    return Agent(_openai(url), tools=[add], output_type=Answer).run_stream_sync(QUESTION).get_output()


def typed_native(url):
    return _run(_openai(url), output_type=NativeOutput(Answer))


def typed_responses(url):
    return _run(_openai(url, OpenAIResponsesModel), output_type=Answer)


def typed_anthropic(url):
    return _run(AnthropicModel(MODEL, provider=AnthropicProvider(base_url=url, api_key=KEY)), output_type=Answer)
