"""Folders and PDFs to attach."""

import io
import os
import time

import pypdf
from pypdf.generic import ContentStream, DictionaryObject, NameObject

from tests.helpers.support import random_text


def write_folder(folder, count, length):
    """Files that last changed long ago, in the order of their names."""
    folder.mkdir()
    paths = [folder / f"{number:02}.txt" for number in range(count)]
    for number, path in enumerate(paths):
        path.write_text(f"File {random_text(number, length - 5)}")
        os.utime(path, (time.time() - 1000 + number,) * 2)
    return paths


def block(name, text):
    return f'<file name="{name}">\n{text}\n</file>\n\n'


def pdf(*pages, password=None):
    """A page with "" has no text."""
    writer, file = pypdf.PdfWriter(), io.BytesIO()
    font = {"/Type": "/Font", "/Subtype": "/Type1", "/BaseFont": "/Helvetica"}
    fonts = {NameObject("/F"): DictionaryObject({NameObject(key): NameObject(value) for key, value in font.items()})}
    for text in pages:
        page, content = writer.add_blank_page(300, 300), ContentStream(None, None)
        page[NameObject("/Resources")] = DictionaryObject({NameObject("/Font"): DictionaryObject(fonts)})
        content.set_data(f"BT /F 12 Tf 20 200 Td ({text}) Tj ET".encode())
        page.replace_contents(content)
    if password is not None:
        writer.encrypt(password, "owner", algorithm="AES-128")
    writer.write(file)
    return file.getvalue()


def raw_pdf(content, annotations, *others, catalog=""):
    """A page in PDF's own syntax. `others` are the objects numbered from 5, and the font is /F."""
    resources = "/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    page = f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 600 800]{resources}/Contents 4 0 R/Annots[{''.join(annotations)}]>>"
    objects = [f"<</Type/Catalog/Pages 2 0 R{catalog}>>", "<</Type/Pages/Count 1/Kids[3 0 R]>>", page]
    for body in (content, *others):
        is_drawing = not body.startswith("<<")
        objects.append(f"<<{resources}/Length {len(body)}>>\nstream\n{body}\nendstream" if is_drawing else body)
    text, table = "%PDF-1.7\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, body in enumerate(objects, start=1):
        table += f"{len(text):010} 00000 n \n"
        text += f"{number} 0 obj\n{body}\nendobj\n"
    return f"{text}{table}trailer<</Size {len(objects) + 1}/Root 1 0 R>>\nstartxref\n{len(text)}\n%%EOF\n".encode()
