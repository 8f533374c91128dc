from tools import write_lowering


def test_the_listings_are_what_the_compiler_writes():
    page = write_lowering.PAGE.read_text(encoding="utf-8")
    assert len(write_lowering.LISTING.findall(page)) == page.count("<!--") > 8
    assert write_lowering.with_listings(page) == page, "run `python -m tools.write_lowering`"
