"""The text of Office files, EPUB, HTML and notebooks, and the refusals of those that cannot be read."""

import io
import json
import re

import pytest

from llamakv.documents import extraction
from llamakv.documents.formats import OLE_MARK
from llamakv.documents.text import AS_TEXT, AS_WRITTEN, read_stream, read_text
from llamakv.errors import LlamaKVError
from tests.helpers.office import (
    deck,
    epub,
    notebook,
    open_document,
    paragraph,
    run,
    unzipped,
    word,
    word_table,
    workbook,
    zipped,
)

PAGE = "<!DOCTYPE html><title>Menu</title><p>Café <b>crème</b> \u2013 3 €"
PAGE_TEXT = "Menu\n\nCafé crème \u2013 3 €"
LETTER = word(paragraph("Dear Ada"))


def text_of(data, name, reading=AS_TEXT, encoding=None):
    return read_stream(io.BytesIO(data.encode() if isinstance(data, str) else data), name, encoding, reading)


def test_word_keeps_tables_notes_boxes_insertions_headers_and_comments():
    box = f"<w:r><w:pict><v:shape><v:textbox><w:txbxContent>{paragraph('In a box')}</w:txbxContent></v:textbox>"
    data = word(
        paragraph("Pay ", run("a_b*c", "<w:b/>"), '<w:r><w:footnoteReference w:id="7"/></w:r>'),
        paragraph(f"<w:ins>{run('New')}</w:ins>", "<w:del><w:r><w:delText>Old</w:delText></w:r></w:del>"),
        paragraph(run("Struck", "<w:strike/>"), " 10", run("3", '<w:vertAlign w:val="superscript"/><w:lang/>')),
        word_table(["Item", "", "Price"], ["", "", ""], ["Tea|milk", "", "3"]),
        paragraph(f"{box}</v:shape></w:pict></w:r>"),
        footnotes=f'<w:footnote w:id="7">{paragraph("By Friday")}</w:footnote>',
        header=paragraph("Acme", f"<w:del>{run('Gone')}</w:del>") + paragraph("Ltd"),
        comments=f'<w:comment w:id="1">{paragraph("Too low")}</w:comment>',
    )
    assert text_of(data, "a.docx").split("\n\n") == [
        "Pay a_b*c[^1]",
        "New",
        "~~Struck~~ 10^3",
        "| Item | Price |\n| Tea\\|milk | 3 |",
        "In a box",
        "[^1]: By Friday",
        *("## Headers and footers", "Acme Ltd", "## Comments", "Too low"),
    ]


@pytest.mark.parametrize(
    ("style", "labels"),
    [("decimal", "8. 9."), ("lowerLetter", "h. i."), ("upperRoman", "VIII. IX."), ("bullet", "- -")],
)
def test_a_list_has_the_labels_that_word_shows(style, labels):
    level = f'<w:lvl w:ilvl="0"><w:start w:val="8"/><w:numFmt w:val="{style}"/><w:lvlText w:val="%1."/></w:lvl>'
    numbering = f'<w:abstractNum w:abstractNumId="0">{level}</w:abstractNum>'
    numbering += '<w:num w:numId="1"><w:abstractNumId w:val="0"/></w:num>'
    item = paragraph('<w:pPr><w:numPr><w:ilvl w:val="0"/><w:numId w:val="1"/></w:numPr></w:pPr>', "Item")
    assert text_of(word(item, item, numbering=numbering), "a.docx").split("\n") == [
        f"{label} Item" for label in labels.split()
    ]


def test_slides_come_in_their_order_with_their_numbers_and_speaker_notes():
    data = deck(("Costs", "Say it slowly"), ("Welcome", ""), order=[1, 0])
    assert text_of(data, "a.pptx") == "[Slide 1]\n\nWelcome\n\n[Slide 2]\n\nCosts\n\n> Say it slowly"


def test_a_workbook_shows_its_values_also_hidden_ones_and_its_comments_and_boxes():
    def fill(book, sheet):
        sheet.write_row("B3", ["Item", "Share", "Day"])
        sheet.write("B4", "Tea")
        sheet.write("C4", "=3/20", book.add_format({"num_format": "0%"}), 0.15)
        sheet.write("D4", 45323, book.add_format({"num_format": "yyyy-mm-dd"}))
        sheet.write("B9", "Filtered out")
        sheet.set_row(8, options={"hidden": True})
        sheet.set_column("D:D", options={"hidden": True})
        sheet.write_comment("C4", "A guess")
        sheet.insert_textbox("F1", "Draft")
        book.add_worksheet("Old").write("A1", "Last year")
        book.get_worksheet_by_name("Old").hide()

    table = "| Item | Share | Day |\n| Tea | 15% | 2024-02-01 |\n| Filtered out |  |  |"
    assert text_of(workbook(fill), "a.xlsx").split("\n\n") == [
        *("## Prices", table, "## Old", "| Last year |", "## Text boxes", "Draft", "## Comments", "C4: A guess"),
    ]


def test_formulas_that_were_never_calculated_are_remarked_on(caplog):
    text_of(workbook(lambda book, sheet: sheet.write_row("A1", [2, "=A1*2"])), "a.xlsx")
    assert not caplog.text
    parts = unzipped(workbook(lambda book, sheet: sheet.write_row("A1", [2, "=A1*2"])))
    parts["xl/worksheets/sheet1.xml"] = parts["xl/worksheets/sheet1.xml"].replace(b"<v>0</v>", b"<v></v>")
    assert text_of(zipped(parts), "a.xlsx") == "| 2 |"
    assert "a.xlsx has formulas without their results" in caplog.text


@pytest.mark.parametrize(("kind", "is_left_out"), [("scatter", True), ("bubble", True), ("bar", False)])
def test_a_chart_whose_points_are_left_out_is_remarked_on(caplog, kind, is_left_out):
    chart = f'<c:chartSpace xmlns:c="chart"><c:{kind}Chart></c:{kind}Chart></c:chartSpace>'
    assert "Sales" in text_of(zipped(unzipped(deck(("Sales", ""))) | {"ppt/charts/chart1.xml": chart}), "a.pptx")
    assert ("a.pptx has a scatter or bubble chart" in caplog.text) == is_left_out


@pytest.mark.parametrize(("kind", "is_left_out"), [("chart", True), ("text", False)])
def test_a_chart_in_an_open_document_is_remarked_on(caplog, kind, is_left_out):
    embedded = {"Object 1/content.xml": f'<office:body xmlns:office="office"><office:{kind}/></office:body>'}
    assert text_of(zipped(unzipped(open_document("<text:p>Sales</text:p>", "")) | embedded), "a.odt") == "Sales"
    assert ("a.odt has a chart" in caplog.text) == is_left_out


@pytest.mark.parametrize(("cell", "last_line"), [("B1048576", "\n|  | x |"), ("XFD1048576", "\n|  |  | x |")])
def test_a_stray_cell_in_the_last_row_costs_one_line(cell, last_line):
    def fill(book, sheet):
        sheet.merge_range("A1:B2", "Title")
        sheet.write_row("A3", ["Tea", 3])
        sheet.write_blank("Z8", None, book.add_format({"bold": True}))
        sheet.write("C9", "x")

    parts, name = unzipped(workbook(fill)), "xl/worksheets/sheet1.xml"
    for near, far in {"Z8": "Z900000", "8": "900000", "C9": cell, "9": "1048576"}.items():  # XlsxWriter is slow at it.
        parts[name] = parts[name].replace(f'r="{near}"'.encode(), f'r="{far}"'.encode())
    text = text_of(zipped(parts), "a.xlsx")
    assert (text.count("\n"), "| Tea | 3 |" in text, text.endswith(last_line)) == (2, True, True)


def test_a_book_follows_its_spine():
    data = epub("<h1>One</h1><p>A&nbsp;b 10<sup>3</sup><br/>c</p>", "<aside><p>A note</p></aside><pre>x  = 1</pre>")
    assert text_of(data, "a.epub") == "# One\n\nA b 10^3\nc\n\nA note\n\n```\nx  = 1\n```"


def test_open_document_keeps_comments_apart_and_marks_exponents():
    style = '<style:style style:name="T1" style:family="text"><style:text-properties style:text-position="super 58%"/>'
    comment = "<office:annotation><dc:creator>Ada</dc:creator><text:p>Sure?</text:p></office:annotation>"
    body = f'<text:p>{comment}10<text:span text:style-name="T1">3</text:span></text:p>'
    assert text_of(open_document(body, f"{style}</style:style>"), "a.odt") == "10^3\n\n## Comments\n\nSure?"


def test_a_web_page_loses_its_markup_and_none_of_its_text():
    page = (
        "<title>Shop</title><style>p {}</style><script>let x</script><nav><a href='/long/path'>Home</a></nav>"
        "<h1>Tea</h1><p>5 &lt; 10<sup>3</sup> <img alt=Cup src='data:image/png;base64,AAAA'> <img alt=Pot src=p.png>"
        "<div hidden>Second tab</div><form><label>Name</label></form><ol start=3><li>Boil<li>Pour</ol>"
        "<table><tr><th>Kind<th>Price<tr><td>Green<td>3</table><pre>a\n  b</pre><footer>Imprint</footer>"
    )
    assert text_of(page, "a.html").split("\n\n") == [
        *("Shop", "Home", "# Tea", "5 < 10^3^ Cup Pot", "Second tab", "Name", "3. Boil\n4. Pour"),
        *("| Kind | Price |\n| --- | --- |\n| Green | 3 |", "```\na\n  b\n```", "Imprint"),
    ]
    assert text_of(page, "a.html", AS_WRITTEN) == page


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("A.HTM", PAGE.encode("utf-8-sig")),
        ("a.html", PAGE.encode("utf-16")),
        ("a.html", f'<meta http-equiv=Content-Type content="text/html; charset=iso-8859-1">{PAGE}'.encode("cp1252")),
        ("a.html", f"<meta charset=windows-1252>{PAGE}".encode()),
        ("standard input", f"\r\n<!-- saved from url -->\r\n{PAGE}"),
        ("export.xls", PAGE),
        ("export.xls", PAGE.replace("<!DOCTYPE html>", "<meta charset=utf-8>")),
    ],
    ids=range(7),
)
def test_a_page_as_people_save_it_has_the_same_text(name, data):
    assert text_of(data, name) == PAGE_TEXT


def test_content_decides_only_where_the_name_does_not():
    assert text_of(PAGE, "index.php") == text_of(PAGE, "page.txt") == PAGE
    assert text_of('{"cells": [1]}', "standard input") == '{"cells": [1]}'
    for piped in ("<table><tr><td>1", "Content-Type: multipart/related;"):
        assert text_of(piped, "standard input") == piped
    assert text_of(notebook("Hi"), "standard input") == "Hi"
    assert {text_of(LETTER, name, AS_WRITTEN) for name in ("standard input", "A.DOCX", "renamed.doc")} == {"Dear Ada"}


def test_a_notebook_has_its_outputs_and_no_pictures():
    def shown(**forms):
        return {
            "output_type": "display_data",
            "metadata": {},
            "data": {k.replace("_", "/"): v for k, v in forms.items()},
        }

    data = notebook(
        "# Trial\n![plot](data:image/png;base64,QUJD)",
        (
            "train()",
            {"output_type": "stream", "name": "stdout", "text": ["10%\r100%\r\n", "done\n"]},
            shown(text_plain="<Figure size 640x480>", image_png="QUJD" * 100),
            shown(text_plain="<IPython.core.display.HTML object>", text_html="<p>Loss <b>0.3</b></p>"),
            shown(text_plain="   a\n0  1", text_html="<table></table>"),
            {"output_type": "error", "ename": "E", "evalue": "", "traceback": ["\x1b[0;31mKeyError\x1b[0m: 'x'"]},
        ),
    )
    outputs = "100%\ndone\n<Figure size 640x480>\nLoss 0.3\n   a\n0  1\nKeyError: 'x'"
    expected = f"# Trial\n![plot]()\n\n```python\ntrain()\n```\n\nOutput:\n```\n{outputs}\n```"
    assert text_of(data, "a.ipynb") == text_of(data.decode().encode("utf-16"), "a.ipynb") == expected


def test_a_notebook_of_version_3_is_read_too():
    cell = {"cell_type": "code", "input": "1+1", "metadata": {}, "language": "python", "collapsed": False}
    cell["outputs"] = [{"output_type": "pyout", "text": "2", "metadata": {}, "prompt_number": 1}]
    old = {"nbformat": 3, "nbformat_minor": 0, "metadata": {}, "worksheets": [{"cells": [cell], "metadata": {}}]}
    assert text_of(json.dumps(old), "a.ipynb") == "```\n1+1\n```\n\nOutput:\n```\n2\n```"


def with_parts(data, parts):
    return zipped(unzipped(data) | parts)


def claiming(size):
    """A letter whose last part says that it unpacks to this size."""
    place = LETTER.rindex(b"PK\x01\x02") + 24
    return LETTER[:place] + size.to_bytes(4, "little") + LETTER[place + 4 :]


def nested_tables(depth):
    return word("<w:tbl><w:tr><w:tc>" * depth, paragraph("x"), "</w:tc></w:tr></w:tbl>" * depth)


REFUSALS = {
    "password.docx": (lambda: OLE_MARK + bytes(600) + "EncryptedPackage".encode("utf-16-le"), "has a password"),
    "password.odt": (lambda: zipped({"META-INF/manifest.xml": "<manifest:encryption-data/>"}), "has a password"),
    "old.doc": (lambda: OLE_MARK + bytes(600), "old binary format; save it as .docx"),
    "binary.xlsb": (lambda: zipped({"xl/workbook.bin": "\0"}), "binary workbook"),
    "drm.epub": (lambda: with_parts(epub("x"), {"META-INF/encryption.xml": '<a URI="c1.xhtml"/>'}), "DRM"),
    "chapter.epub": (
        lambda: zipped({name: data for name, data in unzipped(epub("One", "Two")).items() if name != "c1.xhtml"}),
        "is damaged (c1.xhtml is missing)",
    ),
    "cut.docx": (lambda: LETTER[:-30], "damaged or cut short"),
    "slide.pptx": (lambda: with_parts(deck(("A", ""), ("B", "")), {"ppt/slides/s1.xml": "<a><"}), "ppt/slides/s1.xml"),
    "pictures.pptx": (lambda: deck(("", "")), "has no text"),
    "empty.pptx": (lambda: deck(), "has no slides"),
    "generated.docx": (lambda: word(paragraph("Title"), '<w:altChunk r:id="r0"/>'), "open and save it in Word"),
    "wiki.doc": (lambda: "Subject: Export\nMIME-Version: 1.0\nContent-Type: multipart/related;", "web archive"),
    "report.xls": (lambda: '<?xml version="1.0"?>\n<?mso-application progid="Excel.Sheet"?>', "Office 2003's XML"),
    "archive": (lambda: zipped({"a.txt": "x"}), "is a ZIP archive"),
    "bomb.docx": (lambda: claiming(2**27), "unpacks to over 128 MiB"),
    "deep.docx": (lambda: nested_tables(5000), "too deeply nested"),
    "deep.html": (lambda: "<div>" * 5000 + "x", "nested too deeply"),
    "deep.ipynb": (lambda: "[" * 100_000, "nested too deeply"),
    "shell.html": (lambda: "<div id=app></div><script>go()</script>", "without text"),
    "legacy.html": (lambda: PAGE.encode("cp1252"), "line 1: not UTF-8 text"),
    "cut.ipynb": (lambda: notebook("Hi")[:-20], "no readable notebook (Unterminated string"),
    "other.ipynb": (lambda: "[1]", "no readable notebook"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_a_file_that_cannot_be_read_whole_is_refused_with_the_cause(name):
    make, words = REFUSALS[name]
    with pytest.raises(LlamaKVError, match=f"^{name}.*{re.escape(words)}"):
        text_of(make(), name)


def test_text_past_the_limit_and_a_huge_file_are_refused(tmp_path):
    with pytest.raises(LlamaKVError, match="over 16 MiB"):
        text_of(deck(("x" * 2**20, ""), order=[0] * 17), "a.pptx")
    with (tmp_path / "a.docx").open("wb") as file:
        file.write(LETTER)
        file.truncate(2**30 + 1)
    with pytest.raises(LlamaKVError, match="over 1 GiB"):
        read_text(tmp_path / "a.docx")


@pytest.mark.parametrize(
    ("limits", "words"),
    [
        ({"_MOST_MEMORY_BYTES": 2**27}, "MiB of memory"),
        ({"_MOST_CPU_SECONDS": 0, "_CPU_SECONDS_PER_MIB": 0}, "seconds"),
    ],
)
def test_a_small_file_that_takes_gigabytes_ends_its_reader_and_the_next_is_read(monkeypatch, limits, words):
    with monkeypatch.context() as patch:
        for name, value in limits.items():
            patch.setattr(extraction, name, value)
        with pytest.raises(LlamaKVError, match=f"a.pptx takes over .* {words}"):
            text_of(deck(("x" * 2**20, ""), order=[0] * 5000), "a.pptx")
    assert text_of(LETTER, "a.docx") == "Dear Ada"


def test_the_reader_imports_nothing_from_the_working_directory_and_its_crash_is_an_error(tmp_path, monkeypatch):
    (tmp_path / "json.py").write_text("raise SystemExit")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [each for each in extraction.sys.path if each not in ("", ".")])
    extractor = extraction._Extractor()
    assert extractor.extract("html", b"<p>Hi", "a.html").text == "Hi"
    extractor.stop()
    monkeypatch.setattr(extraction, "_CHILD_PROGRAM", "raise SystemExit")
    with pytest.raises(LlamaKVError, match=r"a\.html crashed its reader"):
        extractor.extract("html", b"<p>Hi", "a.html")


@pytest.mark.parametrize(
    ("markup", "kept"),
    [
        ("<body><hr><h1>Invoice</h1><p>To: Pay 500 EUR.</p><hr><p>Regards</p>", "Pay 500 EUR."),
        ("<pre><code>write ![logo](img/logo.png)</code></pre>", "![logo](img/logo.png)"),
        (f"<p>Forum</p><noscript><p>{'A long post. ' * 30}</p></noscript>", "A long post."),
        ("<p>101<sub>2</sub></p>", "101~2"),
    ],
)
def test_html_loses_no_text(markup, kept):
    assert kept in text_of(markup, "a.html")


@pytest.mark.parametrize(
    ("number_format", "shown"),
    [
        ("0.00;[Red]0.00", "-1500.25"),
        ("0.00;", "-1500.25"),
        ("0.00;[Red]-0.00", "-1500.25"),
        ("0.00_);(0.00)", "(1500.25)"),
        ("0.00;\\\u22120.00", "\u22121500.25"),
    ],
)
def test_a_negative_number_keeps_a_sign(number_format, shown):
    def fill(book, sheet):
        sheet.write(0, 0, -1500.25, book.add_format({"num_format": number_format}))

    assert f"| {shown} |" in text_of(workbook(fill), "a.xlsx")


UP, DOWN = '<w:vertAlign w:val="superscript"/>', '<w:vertAlign w:val="subscript"/>'


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (["101", run("2", DOWN), " x", run("i", DOWN), " C", run("max", DOWN)], "101_2 x_i C_(max)"),
        (["2", run("n", UP), " 2", run("n+1", UP), " 10", run("3", UP), "5"], "2^n 2^(n+1) 10^(3)5"),
        (["10", run("\u2013", UP), run("1", UP), run("2 ", UP), "m"], "10^\u201312 m"),
        (["1", run("st", UP), " Acme", run("®", UP)], "1st Acme®"),
        ([f"<w:pPr><w:rPr>{UP}</w:rPr></w:pPr>", "25 m", run("2", UP)], "25 m^2"),
        (["10", run("3", f"<w:rPrChange><w:rPr>{UP}</w:rPr></w:rPrChange>")], "103"),
    ],
)
def test_raised_and_lowered_text_stays_apart_from_its_base(content, text):
    data = word(paragraph(*content), header=paragraph(*content))
    assert text_of(data, "a.docx") == f"{text}\n\n## Headers and footers\n\n{text}"


def test_raised_and_lowered_text_is_marked_in_every_kind_of_package():
    def fill(book, sheet):
        sheet.write_rich_string("A1", "10", book.add_format({"font_script": 1}), "3", " m")

    assert text_of(workbook(fill), "a.xlsx") == "| 10^3 m |"
    assert text_of(deck(('101</a:t></a:r><a:r><a:rPr baseline="-25000"/><a:t>2', "")), "a.pptx").endswith("101_2")
    assert text_of(epub("<p>101<sub>2</sub> 2<sup><i>n</i></sup></p>"), "a.epub") == "101_2 2^n"
    style = '<style:style style:name="T1"><style:text-properties style:text-position="sub 58%"/></style:style>'
    body = '<text:p>101<text:span text:style-name="T1">2</text:span></text:p>'
    assert text_of(open_document(body, style), "a.odt") == "101_2"


def symbol(font, code):
    return f'<w:r><w:sym w:font="{font}" w:char="{code}"/></w:r>'


def form_field(settings):
    return (
        f'<w:r><w:fldChar w:fldCharType="begin"><w:ffData><w:name w:val="A"/>{settings}</w:ffData></w:fldChar></w:r>'
        '<w:r><w:instrText> FORM </w:instrText></w:r><w:r><w:fldChar w:fldCharType="end"/></w:r>'
    )


CHOICES = '<w:listEntry w:val="Tea"/><w:listEntry w:val="R&amp;D"/></w:ddList>'


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (["10", "<w:r><w:noBreakHyphen/></w:r>", "12"], "10-12"),
        ([symbol("Symbol", "F0B3"), "5 ", symbol("Symbol", "F06D"), "g", symbol("Symbol", "F025")], "≥5 μg%"),
        ([symbol("Wingdings", "F0FE"), symbol("Wingdings", "F0A8"), symbol("Webdings", "F021")], "☑☐(symbol)"),
        ([f"<w:r><w:ruby><w:rt>{run('かん')}</w:rt><w:rubyBase>{run('漢')}</w:rubyBase></w:ruby></w:r>", "字"], "漢字"),
        ([form_field('<w:checkBox><w:default w:val="0"/><w:checked/></w:checkBox>'), " Yes"], "[x] Yes"),
        ([form_field('<w:checkBox><w:default w:val="1"/><w:checked w:val="0"/></w:checkBox>'), " No"], "[ ] No"),
        ([form_field('<w:checkBox><w:default w:val="1"/></w:checkBox>'), " Yes"], "[x] Yes"),
        (["For ", form_field(f'<w:ddList><w:result w:val="1"/>{CHOICES}')], "For R&D"),
        (["For ", form_field(f"<w:ddList>{CHOICES}")], "For Tea"),
    ],
)
def test_what_word_shows_in_a_line_arrives(content, text):
    assert text_of(word(paragraph(*content)), "a.docx") == text


@pytest.mark.parametrize(("saved", "shown"), [("1,500", "-1,500"), ("-1,500", "-1,500"), ("<text:s/>(5)", "(5)")])
def test_a_negative_number_keeps_a_sign_in_open_document(saved, shown):
    cell = (
        f'<table:table-cell office:value-type="float" office:value="-1500"><text:p>{saved}</text:p></table:table-cell>'
    )
    names = 'xmlns:table="urn:oasis:names:tc:opendocument:xmlns:table:1.0"'
    table = f"<table:table {names}><table:table-row>{cell}</table:table-row></table:table>"
    content = unzipped(open_document(table))["content.xml"].replace(b"office:text", b"office:spreadsheet")
    parts = {"mimetype": "application/vnd.oasis.opendocument.spreadsheet", "content.xml": content}
    assert text_of(zipped(parts), "a.ods") == f"| {shown} |"


def test_a_cell_has_its_characters_and_not_their_escapes():
    data = workbook(lambda book, sheet: sheet.write_row("A1", ["1 Main St\r\nOslo", "a_x000D_b"]))
    assert text_of(data, "a.xlsx") == "| 1 Main St Oslo | a_x000D_b |"


def test_a_table_in_a_cell_keeps_its_rows():
    inner = "<table><tr><td>Tea<td>20<tr><td>Milk<td>30</table>"
    page = f"<table><tr><th>Shop<th>Sales<tr><td>North<td>{inner}<tr><td>South<td>5<br>600</table>"
    assert text_of(page, "a.html").endswith("| North | Tea 20<br>Milk 30 |\n| South | 5<br>600 |")


@pytest.mark.parametrize("tag", ['<script src="a.js"/>', "<title />", "<style/>", '<textarea rows="2"/>'])
def test_xhtml_goes_on_after_an_empty_element(tag):
    assert text_of(f"<html><body><p>One</p>{tag}<p>Two</p></body></html>", "a.xhtml") == "One\n\nTwo"


RTF = (
    rb"{\rtf1\ansi\ansicpg1252{\fonttbl{\f0 Arial;}}{\stylesheet{\*\cs7\super Anchor;}}\pard Caf\'e9 \{ 10{\super\f0"
    b"\r\n"
    rb"3} 101\sub 2\nosupersub  2{\super \u8722?1}{\super\chftn} {\deleted\revauthdel1 old}\par}"
    b"\r\n\0"
)


@pytest.mark.parametrize("name", ["a.rtf", "A.DOC", "standard input"])
def test_rtf_goes_in_as_its_text_and_only_whole(name):
    assert text_of(RTF, name) == "Café { 10^3 101_2 2^\u22121 ~~old~~"
    with pytest.raises(LlamaKVError, match="damaged or cut short"):
        text_of(RTF[: RTF.rindex(b"\\par")], name)


@pytest.mark.parametrize(
    ("number_format", "is_1904", "shown"),
    [
        ("m/d/yy", 0, "2024-02-01"),
        ("mmm\\-yy", 1, "2028-02-02"),
        ('[Red]0 "days"', 0, "45323"),
        ("0 &quot;days&quot;", 0, "45323"),
        ("General", 0, "45323"),
    ],
)
def test_a_chart_has_dates_and_not_their_serial_numbers(number_format, is_1904, shown):
    def numbers(tag, code, value):
        points = f'<c:formatCode>{code}</c:formatCode><c:pt idx="0"><c:v>{value}</c:v></c:pt>'
        return f"<c:{tag}><c:numRef><c:numCache>{points}</c:numCache></c:numRef></c:{tag}>"

    address = "http://schemas.openxmlformats.org/drawingml/2006/chart"
    series = numbers("cat", number_format, 45323) + numbers("val", "General", 32)
    plot = f"<c:chart><c:plotArea><c:barChart><c:ser>{series}</c:ser></c:barChart></c:plotArea></c:chart>"
    chart = f'<c:chartSpace xmlns:c="{address}"><c:date1904 val="{is_1904}"/>{plot}</c:chartSpace>'
    graphic = f'<a:graphic><a:graphicData uri="{address}"><c:chart xmlns:c="{address}" r:id="r0"/></a:graphicData>'
    parts = unzipped(deck(("Sales", "")))
    slide, links = "ppt/slides/s0.xml", "ppt/slides/_rels/s0.xml.rels"
    frame = f"<p:graphicFrame>{graphic}</a:graphic></p:graphicFrame></p:spTree>"
    parts[slide] = parts[slide].replace(b"</p:spTree>", frame.encode())
    parts[links] = parts[links].replace(b"notesSlides/n0", b"charts/chart1").replace(b"notesSlide", b"chart")
    assert f"| {shown} | 32 |" in text_of(zipped(parts | {"ppt/charts/chart1.xml": chart}), "a.pptx")
