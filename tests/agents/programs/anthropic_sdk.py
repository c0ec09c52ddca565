"""Anthropic's SDK, with its tool runner."""

from anthropic import Anthropic, beta_tool

from tests.agents.task import KEY, MODEL, QUESTION, Answer, add


def _run(url, **options):
    messages = [{"role": "user", "content": QUESTION}]
    runner = Anthropic(base_url=url, api_key=KEY).beta.messages.tool_runner(
        model=MODEL, max_tokens=1024, messages=messages, tools=[beta_tool(add)], **options
    )
    return runner.until_done()


def prose(url):
    return _run(url).content[-1].text


def typed(url):
    return _run(url, output_format=Answer).parsed_output


def typed_stream(url):
    return _run(url, output_format=Answer, stream=True).parsed_output
