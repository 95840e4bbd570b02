"""Fake OpenAI-compatible servers, each with the behaviour of a real implementation."""

REJECTED = (400, {}, {"error": {"message": "unsupported"}})


def build_completions_handler(model, *, echo):
    """`echo` is "honoured", "apart" as at Together, "ignored" or "rejected"."""

    def respond(body, headers):
        if "prompt" not in body:
            return 404, {}, {}
        prompt = body["prompt"]
        [text] = model.generate([prompt])
        generated = {"tokens": [text[:5]], "token_logprobs": [-0.5]}
        choice = {
            "text": text,
            "logprobs": generated | {"top_logprobs": [model.candidates(prompt)]},
        }
        answer = {"choices": [choice], "usage": {"completion_tokens": 1}}
        if body.get("echo") and echo != "ignored":
            [(tokens, values)] = model.score([prompt])
            if echo == "rejected":
                return REJECTED
            if echo == "apart":
                return answer | {
                    "prompt": [{"logprobs": {"tokens": tokens, "token_logprobs": values}}]
                }
            choice["logprobs"] = {"tokens": [*tokens, text[:5]], "token_logprobs": [*values, -0.5]}
        return answer

    return respond


def build_chat_handler(model, *, prefill):
    """Without `prefill`, it rejects extra options and never continues an assistant message."""

    def respond(body, headers):
        if "messages" not in body:
            return 404, {}, {}
        last = body["messages"][-1]
        if not prefill and ("continue_final_message" in body or "logprobs" in body):
            return REJECTED
        prefix = last["content"].rpartition("\n")[2]
        if last["role"] == "assistant" and not prefill:
            content = "Certainly!"
        elif prefix.startswith("1, 2"):
            content = " 7, 8"
        else:
            content = (
                model.generate([prefix])[0] if prefill else f'"...{model.generate([prefix])[0]}'
            )
        top = [{"token": t, "logprob": v} for t, v in model.candidates(prefix).items()]
        logprobs = {"content": [top[0] | {"top_logprobs": top}]} if body.get("logprobs") else None
        return {"choices": [{"message": {"content": content}, "logprobs": logprobs}]}

    return respond
