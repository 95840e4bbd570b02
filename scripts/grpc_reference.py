"""An MkDocs hook that renders the gRPC reference from the comments in `protos/`."""

import html
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from google.protobuf.descriptor_pb2 import (
    DescriptorProto,
    EnumDescriptorProto,
    FieldDescriptorProto,
    FileDescriptorProto,
    FileDescriptorSet,
    ServiceDescriptorProto,
)
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import Files
from mkdocs.structure.pages import Page

# Identifies a declaration by alternating field numbers and indices, as in `SourceCodeInfo`.
type SourcePath = tuple[int, ...]
type Comments = Mapping[SourcePath, str]

_PROTO_DIRECTORY = Path(__file__).parent.parent / "protos"
_PACKAGE_PREFIX = ".mefa.v1."
_PLACEHOLDER = "<!-- grpc-reference -->"


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Replace `_PLACEHOLDER` with a section for each proto file."""
    if _PLACEHOLDER not in markdown:
        return markdown
    blocks = (block for file in _compile_protos().file for block in _render_file(file))
    return markdown.replace(_PLACEHOLDER, "\n\n".join(blocks))


def _compile_protos() -> FileDescriptorSet:
    """Return the descriptors of the files in `protos/`, with their comments."""
    with tempfile.TemporaryDirectory() as output_directory:
        output_path = Path(output_directory) / "descriptors.binpb"
        arguments = [
            f"--proto_path={_PROTO_DIRECTORY}",
            f"--descriptor_set_out={output_path}",
            "--include_source_info",
            *sorted(map(str, _PROTO_DIRECTORY.rglob("*.proto"))),
        ]
        subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *arguments], check=True)
        return FileDescriptorSet.FromString(output_path.read_bytes())


def _render_file(file: FileDescriptorProto) -> Iterator[str]:
    comments = {
        tuple(location.path): _format_comment(
            f"{location.leading_comments} {location.trailing_comments}"
        )
        for location in file.source_code_info.location
    }
    yield f"## {Path(file.name).name}"
    for index, service in enumerate(file.service):
        yield from _render_service(service, (file.SERVICE_FIELD_NUMBER, index), comments)
    for index, message in enumerate(file.message_type):
        yield from _render_message(message, (file.MESSAGE_TYPE_FIELD_NUMBER, index), comments)
    for index, enum in enumerate(file.enum_type):
        yield from _render_enum(enum, (file.ENUM_TYPE_FIELD_NUMBER, index), comments)


def _render_service(
    service: ServiceDescriptorProto, path: SourcePath, comments: Comments
) -> Iterator[str]:
    rows = [
        (
            f"`{method.name}`",
            ("stream " if method.client_streaming else "") + _format_link(method.input_type),
            ("stream " if method.server_streaming else "") + _format_link(method.output_type),
            comments[(*path, service.METHOD_FIELD_NUMBER, index)],
        )
        for index, method in enumerate(service.method)
    ]
    yield _format_heading(service.name)
    yield comments[path]
    yield _format_table(("Method", "Request", "Response", "Description"), rows)


def _render_message(
    message: DescriptorProto, path: SourcePath, comments: Comments, scope: str = ""
) -> Iterator[str]:
    """Yield the blocks of `message` and its nested types. `scope` is the prefix of its name."""
    name = scope + message.name
    rows = []
    oneof_indices = set()
    for index, field in enumerate(message.field):
        description = comments[(*path, message.FIELD_FIELD_NUMBER, index)]
        if field.HasField("oneof_index") and not field.proto3_optional:
            oneof_indices.add(field.oneof_index)
            description += f" Part of the oneof `{message.oneof_decl[field.oneof_index].name}`."
        field_type = _format_field_type(field, message)
        rows.append((f"`{field.name}`", str(field.number), field_type, description))
    yield _format_heading(name)
    yield comments[path]
    if rows:
        yield _format_table(("Field", "Number", "Type", "Description"), rows)
    for index in sorted(oneof_indices):
        if comment := comments[(*path, message.ONEOF_DECL_FIELD_NUMBER, index)]:
            yield f"Oneof `{message.oneof_decl[index].name}`: {comment}"
    for index, nested in enumerate(message.nested_type):
        if not nested.options.map_entry:
            nested_path = (*path, message.NESTED_TYPE_FIELD_NUMBER, index)
            yield from _render_message(nested, nested_path, comments, f"{name}.")
    for index, enum in enumerate(message.enum_type):
        enum_path = (*path, message.ENUM_TYPE_FIELD_NUMBER, index)
        yield from _render_enum(enum, enum_path, comments, f"{name}.")


def _render_enum(
    enum: EnumDescriptorProto, path: SourcePath, comments: Comments, scope: str = ""
) -> Iterator[str]:
    rows = [
        (f"`{value.name}`", str(value.number), comments[(*path, enum.VALUE_FIELD_NUMBER, index)])
        for index, value in enumerate(enum.value)
    ]
    yield _format_heading(scope + enum.name)
    yield comments[path]
    yield _format_table(("Value", "Number", "Description"), rows)


def _format_field_type(field: FieldDescriptorProto, message: DescriptorProto) -> str:
    """Return the type of `field` as it is declared in `message`, with links to named types."""
    for nested in message.nested_type:
        if nested.options.map_entry and field.type_name.endswith(f".{message.name}.{nested.name}"):
            key_type, value_type = (_format_field_type(item, nested) for item in nested.field)
            return f"map&lt;{key_type}, {value_type}&gt;"
    if field.type_name:
        type_name = _format_link(field.type_name)
    else:
        type_name = FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
    if field.label == FieldDescriptorProto.LABEL_REPEATED:
        return f"repeated {type_name}"
    return f"optional {type_name}" if field.proto3_optional else type_name


def _format_comment(comment: str) -> str:
    """Join the lines of `comment`, and escape HTML and `|` outside its code spans."""
    parts = re.split(r"(`[^`]*`)", " ".join(comment.split()))
    parts[::2] = [html.escape(part, quote=False).replace("|", r"\|") for part in parts[::2]]
    return "".join(parts)


def _format_heading(name: str) -> str:
    return f"### {name} {{#{name}}}"


def _format_link(full_type_name: str) -> str:
    name = full_type_name.removeprefix(_PACKAGE_PREFIX)
    return f"[{name}](#{name})"


def _format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
