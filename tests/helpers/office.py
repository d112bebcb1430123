"""Word, PowerPoint, Excel and EPUB files and notebooks, written in their own syntax."""

import io
import json
import zipfile

import xlsxwriter

_SCHEMAS = "http://schemas.openxmlformats.org"
_RELATIONSHIPS = f"{_SCHEMAS}/officeDocument/2006/relationships"
_NAMESPACES = (
    f'xmlns:w="{_SCHEMAS}/wordprocessingml/2006/main" xmlns:p="{_SCHEMAS}/presentationml/2006/main" '
    f'xmlns:a="{_SCHEMAS}/drawingml/2006/main" xmlns:r="{_RELATIONSHIPS}" xmlns:v="urn:schemas-microsoft-com:vml"'
)


def zipped(parts):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return file.getvalue()


def unzipped(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def _element(tag, content):
    return f"<{tag} {_NAMESPACES}>{content}</{tag}>"


def _links(*links):
    """Each link is a type and a target. Their ids are r0, r1 and so on."""
    lines = (
        f'<Relationship Id="r{number}" Type="{_RELATIONSHIPS}/{kind}" Target="{target}"/>'
        for number, (kind, target) in enumerate(links)
    )
    return f'<Relationships xmlns="{_SCHEMAS}/package/2006/relationships">{"".join(lines)}</Relationships>'


def run(text, properties=""):
    return f'<w:r><w:rPr>{properties}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def paragraph(*content):
    """Plain text becomes a run."""
    return f"<w:p>{''.join(each if each.startswith('<') else run(each) for each in content)}</w:p>"


def word_table(*rows):
    cells = ("".join(f"<w:tc>{paragraph(cell)}</w:tc>" for cell in row) for row in rows)
    return f"<w:tbl>{''.join(f'<w:tr>{row}</w:tr>' for row in cells)}</w:tbl>"


def word(*body, **others):
    """`others` has the content of further parts, such as `footnotes` or `header`."""
    roots = {"header": "hdr", "footer": "ftr"}
    return zipped(
        {
            "_rels/.rels": _links(("officeDocument", "word/document.xml")),
            "word/document.xml": _element("w:document", f"<w:body>{''.join(body)}</w:body>"),
            "word/_rels/document.xml.rels": _links(*((name, f"{name}.xml") for name in others)),
            **{f"word/{name}.xml": _element(f"w:{roots.get(name, name)}", text) for name, text in others.items()},
        }
    )


def _slide(tag, text):
    placeholder = '<p:nvSpPr><p:nvPr><p:ph type="body"/></p:nvPr></p:nvSpPr>' if tag == "p:notes" else ""
    shape = f"<p:sp>{placeholder}<p:txBody><a:p><a:r><a:t>{text}</a:t></a:r></a:p></p:txBody></p:sp>"
    return _element(tag, f"<p:cSld><p:spTree><p:grpSpPr/>{shape}</p:spTree></p:cSld>")


def deck(*slides, order=None):
    """Each slide is its text and its speaker notes. `order` has their indexes as they are shown."""
    ids = "".join(f'<p:sldId id="{256 + index}" r:id="r{index}"/>' for index in order or range(len(slides)))
    parts = {
        "_rels/.rels": _links(("officeDocument", "ppt/presentation.xml")),
        "ppt/presentation.xml": _element("p:presentation", f"<p:sldIdLst>{ids}</p:sldIdLst>"),
        "ppt/_rels/presentation.xml.rels": _links(*(("slide", f"slides/s{each}.xml") for each in range(len(slides)))),
    }
    for index, (text, notes) in enumerate(slides):
        parts[f"ppt/slides/s{index}.xml"] = _slide("p:sld", text)
        parts[f"ppt/slides/_rels/s{index}.xml.rels"] = _links(("notesSlide", f"../notesSlides/n{index}.xml"))
        parts[f"ppt/notesSlides/n{index}.xml"] = _slide("p:notes", notes)
    return zipped(parts)


def workbook(fill):
    """`fill` gets the workbook and its first sheet."""
    file = io.BytesIO()
    with xlsxwriter.Workbook(file, {"in_memory": True}) as book:
        fill(book, book.add_worksheet("Prices"))
    return file.getvalue()


def epub(*chapters):
    """The chapters' files are named against their order."""
    names = [f"c{len(chapters) - index}" for index in range(len(chapters))]
    items = "".join(f'<item id="{name}" href="{name}.xhtml" media-type="application/xhtml+xml"/>' for name in names)
    spine = "".join(f'<itemref idref="{name}"/>' for name in names)
    container = '<container xmlns="urn:oasis:names:tc:opendocument:xmlns:container"><rootfiles>'
    page = '<html xmlns="http://www.w3.org/1999/xhtml"><body>{}</body></html>'
    return zipped(
        {
            "mimetype": "application/epub+zip",
            "META-INF/container.xml": f'{container}<rootfile full-path="book.opf"/></rootfiles></container>',
            "book.opf": (
                f'<package xmlns="http://www.idpf.org/2007/opf"><manifest>{items}</manifest><spine>{spine}</spine>'
                "</package>"
            ),
            **{f"{name}.xhtml": page.format(text) for name, text in zip(names, chapters, strict=True)},
        }
    )


def open_document(body, styles=""):
    names = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in ("office", "text", "style")
    )
    content = (
        f'<office:document-content {names} xmlns:dc="http://purl.org/dc/elements/1.1/"><office:automatic-styles>'
        f"{styles}</office:automatic-styles><office:body><office:text>{body}</office:text></office:body>"
        "</office:document-content>"
    )
    return zipped({"mimetype": "application/vnd.oasis.opendocument.text", "content.xml": content})


def notebook(*cells):
    """A text is a cell of Markdown, and a tuple is code and its outputs."""
    records = [
        {"cell_type": "markdown", "metadata": {}, "source": cell}
        if isinstance(cell, str)
        else {"cell_type": "code", "metadata": {}, "source": cell[0], "outputs": cell[1:]}
        for cell in cells
    ]
    metadata = {"language_info": {"name": "python"}}
    return json.dumps({"cells": records, "metadata": metadata, "nbformat": 4, "nbformat_minor": 4}, indent=1).encode()
