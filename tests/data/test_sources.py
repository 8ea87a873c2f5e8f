import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fapr_fast.data import Case, read_cases, spreadsheet_text

CLEAN = "case,image,mask,split,group,site\n007,in/a.png,gt/a.png,train,01,Köln\n008,in/b.png,gt/b.png,val,02,x\n"
SAVED_AS = {
    "BOM": "\ufeff" + CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "header case and spaces": CLEAN.replace("case,image,mask", " Case, IMAGE ,Mask "),
    "longer column names": CLEAN.replace("image,mask,split", "image_path,Mask File,splits"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n,,,,,\n\n"),
    "backslashes": CLEAN.replace("/", "\\"),
    "Validation": CLEAN.replace("val", "Validation").replace("train", " TRAINING"),
    "typed loosely": CLEAN.replace("val", "Val.").replace("train", "\uff54rain"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "title": "Cases, March\nsep=;\n" + CLEAN.replace(",", ";"),
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "two files joined": CLEAN + CLEAN,
    "quoted": "".join('"' + line.replace(",", '", "') + '"\n' for line in CLEAN.splitlines()),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_csv_as_people_save_it(form, tmp_path, save, scan, lesion, cli):
    for seed, name in enumerate("ab"):
        save(f"in/{name}.png", scan(seed))
        save(f"gt/{name}.png", lesion)
    (tmp_path / "cases.csv").write_bytes(SAVED_AS[form].encode())
    assert read_cases(tmp_path / "cases.csv") == [
        Case("007", tmp_path / "in/a.png", (tmp_path / "gt/a.png",), "train", "01", metadata={"site": "Köln"}),
        Case("008", tmp_path / "in/b.png", (tmp_path / "gt/b.png",), "val", "02", metadata={"site": "x"}),
    ]
    status, said = cli("check", tmp_path / "cases.csv")
    assert status == 0 and "1 train, 1 val" in said


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("image,mask\n", "holds no images"),
        ("file,mask\na,b\n", "no column named `image`"),
        ("image,mask,Mask\na,b,c\n", "more than one column is named mask"),
        ("image,split\na.png,fold1\n", "line 2: the split 'fold1'"),
        ("image,mask\n\n,b.png\n", "line 3: the `image` cell is empty"),
        ("image,note\na.png,left,upper\n", "line 2: 3 cells under 2 columns"),
        ('image,note\na.png,x\nb.png,"open\nc.png,x\n', "after line 2 is never closed"),
        ("image,split\na.png,train\na.png,test\n", "a.png is listed twice"),
        ("case,image\nx,a.png\nX,b.png\n", "both be written as"),
        ("case,image\nx/y,a.png\nx_y,b.png\n", "both be written as"),
    ],
)
def test_a_faulty_csv_is_named_in_one_line(text, cause, tmp_path, cli):
    (tmp_path / "cases.csv").write_text(text)
    with pytest.raises(ValueError, match=cause):
        read_cases(tmp_path / "cases.csv")
    status, said = cli("check", tmp_path / "cases.csv")
    assert status == 1 and cause in said and len(said.splitlines()) == 1


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_declared(encoding, tmp_path):
    (tmp_path / "cases.csv").write_text(CLEAN, encoding)
    with pytest.raises(ValueError, match="--encoding"):
        read_cases(tmp_path / "cases.csv")
    assert read_cases(tmp_path / "cases.csv", encoding=encoding)[0].metadata == {"site": "Köln"}


def test_rows_of_one_image_are_one_case(tmp_path):
    (tmp_path / "cases.csv").write_text("image,mask\na.png,first.png\na.png,second.png\n")
    (case,) = read_cases(tmp_path / "cases.csv")
    assert (case.name, case.group, [mask.stem for mask in case.masks]) == ("a", "a", ["first", "second"])


LAYOUTS = {  # image: (name, split, masks)
    "BUSI": {
        "benign/benign (1).png": ("benign (1)", None, ["benign/benign (1)_mask.png", "benign/benign (1)_mask_1.png"]),
        "benign/benign (10).png": ("benign (10)", None, ["benign/benign (10)_mask.png"]),
    },
    "BUSI's archive": {"Dataset_BUSI_with_GT/b/x.png": ("x", None, ["Dataset_BUSI_with_GT/b/x_mask.png"])},
    "TN3K": {
        "test-image/0000.jpg": ("test-image_0000", "test", ["test-mask/0000.jpg"]),
        "trainval-image/0000.jpg": ("trainval-image_0000", None, ["trainval-mask/0000.jpg"]),
    },
    "images and masks": {
        "Images/échographie 1.JPG": ("échographie 1", None, ["Masks/e\u0301chographie 1.PNG"]),
        "Images/a.b.png": ("a.b", None, ["Masks/a.b_mask.png"]),
        "Images/img_7.png": ("img_7", None, ["Masks/mask_7.png"]),
    },
    "U-KAN": {"images/x.png": ("x", None, ["masks/0/x_mask.png"])},
    "split first": {
        "train/images/a.png": ("a", "train", ["train/masks/a.png"]),
        "valid/images/b.png": ("b", "val", ["valid/masks/b.png"]),
    },
    "split last, no val": {
        "images/train/a.png": ("a", None, ["labels/train/a.png"]),
        "images/test/b.png": ("b", "test", ["labels/test/b.png"]),
    },
    "nnU-Net": {"imagesTs/x_0000.png": ("x_0000", "test", ["labelsTs/x.png"])},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_folders_as_they_ship(layout, tmp_path, save, scan, lesion, cli):
    for seed, (image, (_, _, masks)) in enumerate(LAYOUTS[layout].items()):
        folder = save(image, scan(seed)).parent
        for clutter in (".DS_Store", "._x.png", "Thumbs.db", "notes.txt", "README"):
            (folder / clutter).write_bytes(b"\0\5\26\7")
        for mask in masks:
            save(mask, lesion * scan().dtype.type(255))
    save("__MACOSX/x.png", scan())
    save(".ipynb_checkpoints/x.png", scan())

    def inside(path):
        return path.relative_to(tmp_path).as_posix()

    found = {inside(case.image): (case.name, case.split, [*map(inside, case.masks)]) for case in read_cases(tmp_path)}
    assert found == LAYOUTS[layout]
    assert cli("check", tmp_path)[0] == 0


def test_a_link_back_up_is_not_followed(tmp_path, save, scan):
    save("set/deep/x.png", scan())
    (tmp_path / "set/deep/up").symlink_to(tmp_path / "set")
    assert [case.name for case in read_cases(tmp_path / "set")] == ["x"]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.sets(st.from_regex(r"([ab]/){0,2}(a_)?[xX](_2)?\.(png|jpg)", fullmatch=True), min_size=1))
def test_every_image_gets_a_name_of_its_own(tmp_path_factory, images):
    table = tmp_path_factory.getbasetemp() / "names.csv"
    table.write_text("image\n" + "\n".join(images))
    assert len({case.file_stem.lower() for case in read_cases(table)}) == len(images)


def test_formulas_stay_text():
    cells = ["=1+1", " @x", "-x", "-1.5", "007", "a=b"]
    assert [spreadsheet_text(cell) for cell in cells] == ["'=1+1", "' @x", "'-x", "-1.5", "007", "a=b"]
