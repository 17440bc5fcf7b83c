"""An agent from Pydantic AI that calls tools, with a local model behind it.

pip install 'pydantic-ai-slim[openai]'
infopt serve ibm-granite/granite-4.0-350m
python examples/agent.py [URL]
"""

import sys

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

STOCK = {"bolts": 120, "washers": 35}

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/v1"
agent = Agent(OpenAIChatModel("local", provider=OpenAIProvider(base_url=url, api_key="none")))


@agent.tool_plain
def count_stock(item: str) -> int:
    """Return how many of an item the warehouse has.

    Args:
        item: The item's name, in the plural.
    """
    print(f"count_stock({item!r})")
    return STOCK.get(item.lower(), 0)


print(agent.run_sync("How many bolts and how many washers do we have?").output)
