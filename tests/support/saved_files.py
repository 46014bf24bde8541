"""Files as people save them."""

import zipfile
from pathlib import Path

import openpyxl


def saved(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def workbook(name="t.xlsx", /, **sheets):
    """A cell is a value, or a value and its number format."""
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row, cells in enumerate(rows, 1):
            for column, cell in enumerate(cells, 1):
                value, *form = cell if isinstance(cell, tuple) else (cell,)
                made = sheet.cell(row, column, value)
                made.number_format = form[0] if form else made.number_format
    book.save(name)
    return name


def rewritten(name, old, new):
    """The workbook as a program other than openpyxl would write it."""
    with zipfile.ZipFile(name) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    assert any(old in content for content in members.values())
    with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
        for member, content in members.items():
            archive.writestr(member, content.replace(old, new))
    return name
