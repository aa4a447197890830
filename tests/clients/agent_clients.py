"""One task, as each client's users would write it. Every function returns the final answer.

The clients are imported late, because some read the environment, or go online, when they are imported.
"""

import asyncio
import json
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Literal

from pydantic import BaseModel, Field

QUESTION = "What is the code of locker 12 in the east hall?"
MAX_TURNS = 4
# The Messages API requires a limit.
MAX_TOKENS = 4096

Hall = Literal["east", "west"]
Number = Annotated[int, Field(ge=1, le=99)]


class Locker(BaseModel, extra="forbid"):
    """Looks up the code that opens a locker."""

    hall: Hall
    number: Number


FUNCTION = {"name": "locker_code", "description": Locker.__doc__, "parameters": Locker.model_json_schema()}


@dataclass
class Task:
    address: str
    key: str
    model: str
    stream: bool
    is_forced: bool
    # What the tool returns, and the arguments that it has run with.
    code: str
    calls: list[Locker] = field(default_factory=list)

    @property
    def connection(self):
        return {"base_url": f"{self.address}/v1", "api_key": self.key}

    @property
    def tool(self):
        def locker_code(hall: Hall, number: Number) -> str:
            """Looks up the code that opens a locker."""
            self.calls.append(Locker.model_validate({"hall": hall, "number": number}, strict=True))
            return f"The code of locker {number} in the {hall} hall is {self.code}."

        return locker_code

    def choice(self, call, answer="none"):
        """The settings for the next turn. A small model is made to call first, and to answer then."""
        return {"tool_choice": answer if self.calls else call} if self.is_forced else {}


def chat_loop(task, complete):
    messages, tools = [{"role": "user", "content": QUESTION}], [{"type": "function", "function": FUNCTION}]
    named = {"type": "function", "function": {"name": FUNCTION["name"]}}
    for _ in range(MAX_TURNS):
        message = complete(messages=messages, tools=tools, **task.choice(named)).choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            result = task.tool(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def openai_chat(task):
    import openai

    completions = openai.OpenAI(**task.connection).chat.completions

    def complete(**request):
        if not task.stream:
            return completions.create(model=task.model, **request)
        with completions.stream(model=task.model, **request) as stream:
            return stream.get_final_completion()

    return chat_loop(task, complete)


def openai_responses(task):
    import openai

    responses, items = openai.OpenAI(**task.connection).responses, [{"role": "user", "content": QUESTION}]
    request = {"model": task.model, "input": items, "tools": [{"type": "function", **FUNCTION}]}
    for _ in range(MAX_TURNS):
        choice = task.choice({"type": "function", "name": FUNCTION["name"]})
        if task.stream:
            with responses.stream(**request, **choice) as stream:
                response = stream.get_final_response()
        else:
            response = responses.create(**request, **choice)
        calls = [item for item in response.output if item.type == "function_call"]
        if not calls:
            return response.output_text
        items += response.output
        for call in calls:
            result = task.tool(**json.loads(call.arguments))
            items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})


def agents_sdk(task):
    import agents
    import openai

    def settings():
        return agents.ModelSettings(**task.choice(FUNCTION["name"]))

    class Hooks(agents.AgentHooks):
        async def on_tool_end(self, context, agent, tool, result):
            agent.model_settings = settings()

    async def run():
        async with openai.AsyncOpenAI(**task.connection) as client:
            model = agents.OpenAIResponsesModel(task.model, client)
            agent = agents.Agent("Porter", model=model, tools=[agents.function_tool(task.tool)])
            if task.is_forced:
                agent = agent.clone(model_settings=settings(), hooks=Hooks(), reset_tool_choice=False)
            if not task.stream:
                return await agents.Runner.run(agent, QUESTION, max_turns=MAX_TURNS)
            result = agents.Runner.run_streamed(agent, QUESTION, max_turns=MAX_TURNS)
            async for _ in result.stream_events():
                pass
            return result

    return asyncio.run(run()).final_output


def pydantic_ai_agent(task, model):
    from pydantic_ai import Agent

    async def read_events(context, events):
        async for _ in events:
            pass

    def settings(context):
        # It sends `required` for its only tool's name, and a small model would then call that again and again.
        return task.choice([FUNCTION["name"]]) | {"parallel_tool_calls": False}

    agent = Agent(model, tools=[task.tool], model_settings=settings if task.is_forced else None)
    return asyncio.run(agent.run(QUESTION, event_stream_handler=read_events if task.stream else None)).output


def pydantic_ai_openai(task, model_class):
    from pydantic_ai.models import openai
    from pydantic_ai.providers.openai_compatible import OpenAICompatibleProvider

    provider = OpenAICompatibleProvider("sconce", **task.connection)
    return pydantic_ai_agent(task, getattr(openai, model_class)(task.model, provider=provider))


def pydantic_ai_messages(task):
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    provider = AnthropicProvider(base_url=task.address, api_key=task.key)
    return pydantic_ai_agent(task, AnthropicModel(task.model, provider=provider))


class Answer(BaseModel, extra="forbid"):
    """Gives the user the code."""

    code: str = Field(pattern=r"^\d{1,8}$")


def instructor_models(task):
    """instructor has no loop. It forces a call for each model that it is asked for."""
    import instructor

    client = instructor.from_provider(f"openai/{task.model}", **task.connection)
    messages = [{"role": "user", "content": QUESTION}]

    def extract(model):
        if task.stream:
            return list(client.create_partial(response_model=model, messages=messages))[-1]
        return client.create(response_model=model, messages=messages)

    locker = extract(Locker)
    call = {"id": "1", "type": "function", "function": {"name": "Locker", "arguments": locker.model_dump_json()}}
    messages.append({"role": "assistant", "tool_calls": [call]})
    messages.append({"role": "tool", "tool_call_id": "1", "content": task.tool(locker.hall, locker.number)})
    return extract(Answer).code


def langchain_agent(task, **options):
    from langchain.agents import create_agent
    from langchain.agents.middleware import wrap_model_call
    from langchain_openai import ChatOpenAI

    @wrap_model_call
    def choose(request, handler):
        return handler(request.override(**task.choice(FUNCTION["name"])))

    agent = create_agent(ChatOpenAI(model=task.model, **task.connection, **options), [task.tool], middleware=[choose])
    modes = ["values", "messages"] if task.stream else ["values"]
    events = agent.stream({"messages": [QUESTION]}, {"recursion_limit": 2 * MAX_TURNS}, stream_mode=modes)
    return [state for mode, state in events if mode == "values"][-1]["messages"][-1].text


def litellm_completion(task):
    import litellm

    def complete(**request):
        response = litellm.completion(f"openai/{task.model}", stream=task.stream, **task.connection, **request)
        return litellm.stream_chunk_builder(list(response)) if task.stream else response

    return chat_loop(task, complete)


def anthropic_messages(task):
    import anthropic

    client = anthropic.Anthropic(base_url=task.address, api_key=task.key)
    messages, tools = [{"role": "user", "content": QUESTION}], [anthropic.beta_tool(task.tool).to_dict()]
    request = {"model": task.model, "max_tokens": MAX_TOKENS, "messages": messages, "tools": tools}
    for _ in range(MAX_TURNS):
        choice = task.choice({"type": "tool", "name": FUNCTION["name"]}, {"type": "none"})
        if task.stream:
            with client.messages.stream(**request, **choice) as stream:
                message = stream.get_final_message()
        else:
            message = client.messages.create(**request, **choice)
        if message.stop_reason != "tool_use":
            return "".join(block.text for block in message.content if block.type == "text")
        calls = [block for block in message.content if block.type == "tool_use"]
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": task.tool(**call.input)} for call in calls
        ]
        messages += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]


def anthropic_runner(task):
    import anthropic

    def choice():
        return task.choice({"type": "tool", "name": FUNCTION["name"]}, {"type": "none"})

    runner = anthropic.Anthropic(base_url=task.address, api_key=task.key).beta.messages.tool_runner(
        model=task.model,
        max_tokens=MAX_TOKENS,
        messages=[{"role": "user", "content": QUESTION}],
        tools=[anthropic.beta_tool(task.tool)],
        max_iterations=MAX_TURNS,
        stream=task.stream,
        **choice(),
    )
    for reply in runner:
        message = reply.get_final_message() if task.stream else reply
        if task.is_forced and message.stop_reason == "tool_use":
            runner.set_messages_params(lambda params: params | {"tool_choice": {"type": "none"}})
    return "".join(block.text for block in message.content if block.type == "text")


# Each client, with the route that it speaks.
CLIENTS = {
    "openai-chat": (openai_chat, "/v1/chat/completions"),
    "openai-responses": (openai_responses, "/v1/responses"),
    "agents-sdk": (agents_sdk, "/v1/responses"),
    "pydantic-ai-chat": (partial(pydantic_ai_openai, model_class="OpenAIChatModel"), "/v1/chat/completions"),
    "pydantic-ai-responses": (partial(pydantic_ai_openai, model_class="OpenAIResponsesModel"), "/v1/responses"),
    "pydantic-ai-messages": (pydantic_ai_messages, "/v1/messages"),
    "instructor": (instructor_models, "/v1/chat/completions"),
    "langchain-chat": (langchain_agent, "/v1/chat/completions"),
    "langchain-responses": (partial(langchain_agent, use_responses_api=True), "/v1/responses"),
    "litellm": (litellm_completion, "/v1/chat/completions"),
    "anthropic": (anthropic_messages, "/v1/messages"),
    "anthropic-runner": (anthropic_runner, "/v1/messages"),
}
