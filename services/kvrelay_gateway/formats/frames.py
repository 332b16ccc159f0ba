"""What a chat template writes around each role, for clients that show a conversation as text."""

from kvrelay.lang.transcript import Frame, Frames
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.formats.tokenizer import ModelTokenizer

_CONTENT = "CONTENT"


def role_frames(tokenizer: ModelTokenizer) -> Frames:
    """Renders sample conversations. A role that the template refuses is left out."""

    def around_contents(*roles: str) -> list[str]:
        messages = [{"role": role, "content": _CONTENT} for role in roles]
        try:
            tokens = tokenizer.encode_chat(messages, {}, add_generation_prompt=False)
        except ApiError:
            return []
        return tokenizer.decode(tokens).split(_CONTENT)

    if len(parts := around_contents("user", "assistant", "user")) != 4:
        return {}
    first, before_assistant, before_user, end = parts
    user, assistant = before_user.removeprefix(end), before_assistant.removeprefix(end)
    frames = {
        "user": Frame(first, user, end),
        "assistant": Frame(first.removesuffix(user) + assistant, assistant, end),
    }
    if len(parts := around_contents("system", "user")) == 3:
        frames["system"] = Frame(parts[0], parts[0], parts[1].removesuffix(user))
    return frames
