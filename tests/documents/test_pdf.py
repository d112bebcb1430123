"""The text of PDF forms and annotations."""

import io

import pytest

from llamakv.documents.pdf import pdf_text
from llamakv.documents.text import read_stream
from llamakv.errors import LlamaKVError
from tests.helpers.documents import pdf, raw_pdf


def text_of(data):
    return read_stream(io.BytesIO(data), "form.pdf")


def printed(text, x=50, y=700):
    return f"BT /F 12 Tf {x} {y} Td ({text}) Tj ET "


def annotation(entries, x=200, y=700):
    return f"<</Type/Annot/Rect[{x} {y - 4} {x + 12} {y + 12}]{entries}>>"


def field(entries, x=200, y=700):
    return annotation("/Subtype/Widget" + entries, x, y)


def test_each_value_follows_its_own_label():
    labels = printed("Name:") + printed("Town:", x=300) + printed("Remarks", y=650)
    labels += printed("Yes", x=70, y=500) + printed("No", x=170, y=500) + printed("Thank you", y=400)
    fields = [
        field("/FT/Btn/T(c2)/AS/On", x=150, y=500),
        field("/FT/Tx/T(f3)/V(None)", x=50, y=620),
        field("/FT/Tx/T(f2)/V(Oslo)", x=350),
        field("/FT/Btn/T(c1)/AS/Off", x=50, y=500),
        field("/FT/Tx/T(f1)/V(Alice Berg)"),
    ]
    assert text_of(raw_pdf(labels, fields)).splitlines() == [
        "Name: [f1: Alice Berg] Town: [f2: Oslo]",
        "Remarks [f3: None]",
        "Yes [c1: not checked] No [c2: checked]",
        "Thank you",
    ]


@pytest.mark.parametrize(
    ("entries", "other", "expected"),
    [
        ("/Widget/FT/Tx/T(f1)/TU(Full name:)/V<FEFF674E96F7>", "", " [Full name: 李雷]"),
        ("/Widget/FT/Tx/T(a)/V<EFBBBF5A6FC3AB>", "", " [a: Zoë]"),
        ("/Widget/Parent 5 0 R", "<</FT/Tx/T(a)/V(Inherited)/Parent 5 0 R>>", " [a: Inherited]"),
        ("/Widget/FT/Tx/T(a)/V 5 0 R", "In a stream", " [a: In a stream]"),
        ("/Widget/FT/Tx/T(a)/V(Once)/AP<</N 5 0 R>>", printed("O n c e"), " [a: Once]"),
        ("/Widget/FT/Tx/T(a)/V(0.15)/AP<</N 5 0 R>>", printed("15%"), " [a: 0.15, shown as 15%]"),
        ("/Widget/FT/Tx/T(a)/AP<</N 5 0 R>>", printed("Only drawn"), " [a: Only drawn]"),
        ("/Widget/FT/Ch/T(a)/V[(NO)(Peru)]/Opt[[(NO)(Norway)](Peru)(Chad)]", "", " [a: Norway, Peru]"),
        ("/Widget/FT/Btn/Ff 32768/T(a)/V/Red/AS/Red", "", " [a: selected (Red)]"),
        ("/Widget/FT/Btn/Ff 32768/T(a)/V/Red/AP<</N<</Blue 5 0 R>>>>", "", " [a: not selected]"),
        ("/Widget/FT/Btn/T(a)/V/Yes", "", " [a: checked]"),
        ("/Widget/FT/Sig/T(a)/V<</Type/Sig>>/AP<</N 5 0 R>>", printed("Signed by Ann"), " [a: Signed by Ann]"),
        ("/FreeText/Contents(Typed on the page)", "", " [Typed on the page]"),
        ("/Stamp/AP<</N 5 0 R>>", printed("VOID"), " [VOID]"),
        ("/Text/Contents(Is this right?)", "", " [comment: Is this right?]"),
        ("/Widget/FT/Tx/T(empty)/V null", "", ""),
        ("/Widget/FT/Tx/T(hidden)/V(Secret)/F 2", "", ""),
        ("/Widget/FT/Tx/T(password)/V(Secret)/Ff 8192", "", ""),
        ("/Link/Contents(A link's description)", "", ""),
    ],
)
def test_what_a_reader_sees_arrives_and_what_is_hidden_does_not(entries, other, expected):
    assert text_of(raw_pdf(printed("Label"), [annotation("/Subtype" + entries)], other)) == "Label" + expected


def test_a_drawing_that_the_form_calls_stale_gives_way_to_the_value():
    stale = [field("/FT/Tx/T(a)/V(New)/AP<</N 5 0 R>>")]
    assert text_of(raw_pdf("", stale, printed("Old"), catalog="/AcroForm<</NeedAppearances true>>")) == "[a: New]"


def test_a_form_whose_pages_are_only_a_placeholder_is_refused():
    with pytest.raises(LlamaKVError, match="XFA form"):
        text_of(raw_pdf(printed("Please wait..."), [], catalog="/NeedsRendering true"))
    assert text_of(raw_pdf(printed("Text"), [], catalog="/NeedsRendering false")) == "Text"


def test_pages_past_the_size_limit_are_not_extracted(monkeypatch):
    data, extracted = pdf(*["x"] * 20), []
    monkeypatch.setattr("llamakv.documents.pdf.MAX_TEXT_BYTES", 2**20)
    monkeypatch.setattr("pypdf.PageObject.extract_text", lambda page: extracted.append(page) or "x" * 600_000)
    with pytest.raises(LlamaKVError, match="which no context holds"):
        pdf_text(data, "long.pdf")
    assert len(extracted) == 2
