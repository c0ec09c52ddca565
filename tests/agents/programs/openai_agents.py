"""OpenAI's Agents SDK, which uses the Responses API unless it is told otherwise."""

import asyncio

from agents import Agent, OpenAIChatCompletionsModel, OpenAIResponsesModel, Runner, function_tool
from openai import AsyncOpenAI

from tests.agents.task import KEY, MODEL, QUESTION, Answer, add


def _agent(url, api=OpenAIResponsesModel, **options):
    model = api(MODEL, AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY))
    return Agent(name="counter", model=model, tools=[function_tool(add)], **options)


async def _stream(agent):
    result = Runner.run_streamed(agent, QUESTION)
    async for _ in result.stream_events():
        pass
    return result.final_output


def prose(url):
    return Runner.run_sync(_agent(url), QUESTION).final_output


def typed(url):
    return Runner.run_sync(_agent(url, output_type=Answer), QUESTION).final_output


def typed_stream(url):
    return asyncio.run(_stream(_agent(url, output_type=Answer)))


def typed_chat(url):
    return Runner.run_sync(_agent(url, OpenAIChatCompletionsModel, output_type=Answer), QUESTION).final_output


def typed_chat_stream(url):
    return asyncio.run(_stream(_agent(url, OpenAIChatCompletionsModel, output_type=Answer)))
