"""What a step removed, for the boundary's record."""

from collections.abc import Iterator

from compaction import v1 as pb
from compaction.core.content import around_images
from compaction.core.history import History

_LISTED, _PREVIEW = 200, 120


def applied(name: str, seen: History, kept: History) -> pb.AppliedStep | None:
    """None if the step changed nothing."""
    if list(map(id, seen)) == list(map(id, kept)):
        return None
    removed = list(_removals(seen, kept))
    return pb.AppliedStep(name=name, messages=len(removed), removed=removed[:_LISTED])


def _removals(seen: History, kept: History) -> Iterator[pb.Removed]:
    """A step returns the entries that it leaves alone as they are, and edits others in place."""
    before, after = set(map(id, seen)), set(map(id, kept))
    for index, entry in enumerate(seen):
        if id(entry) in after:
            continue
        parts = _parts(entry.message)
        part, text = "message", "\n".join(filter(None, parts.values()))
        if len(kept) == len(seen) and id(kept[index]) not in before:
            edited = _parts(kept[index].message)
            changed = [name for name in parts if parts[name] != edited[name]]
            if changed == ["content", "images"] and not kept[index].message.images:
                only = all(piece in edited["content"] for piece in around_images(entry.message))
                changed = ["images" if only else "content"]
            if len(changed) == 1 and kept[index].message.role == entry.message.role:
                part, text = changed[0], parts[changed[0]]
        yield pb.Removed(
            role=entry.message.role, part=part, characters=len(text), preview=text[:_PREVIEW]
        )


def _parts(message: pb.Message) -> dict[str, str]:
    calls = " ".join(f"{call.name}({call.arguments_json})" for call in message.tool_calls)
    return {
        "content": message.content,
        "images": " ".join(f"image {image.digest.hex()[:12]}" for image in message.images),
        "arguments": calls,
        "reasoning": message.reasoning,
    }
