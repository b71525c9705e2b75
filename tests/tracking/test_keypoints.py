import numpy as np
import pytest
from scipy.io import savemat

from tilefuse.tracking.keypoints import read_keypoints


@pytest.mark.parametrize(
    "text",
    [
        "keypoint,x,y\nNA,1.5,2\n007,30,4\n",
        "\ufeffName, X, Y\r\nNA, 1.5, 2\r\n\r\n007, 30, 4\r\n,,\r\n",
        "Pose\n\njoint;x (px);y (px)\nNA;1,5;2\n007;30;4\n",
        "y\tframe\tx\tlabel\tscore\n2\t0\t1.5\tNA\t1\n4\t0\t3e1\t007\t\n",
        ',keypoint,x,y\n0,"NA","1.5","2"\n1,007,30,4',
    ],
)
def test_common_csv_dialects_are_read(tmp_path, text):
    (tmp_path / "a.csv").write_text(text, encoding="utf-8")
    found = read_keypoints(tmp_path / "a.csv")
    assert (found.names, list(found.frames)) == (["NA", "007"], [0])
    assert found.frames[0].tolist() == [[1.5, 2], [30, 4]]


def test_thousands_separators_and_non_breaking_spaces(tmp_path):
    rows = "0;a b;1,288.5;1.288,5\n1;a\xa0b;1\xa0288,5;1288.5"
    (tmp_path / "a.csv").write_text(f"frame;name;x;y\n{rows}", encoding="utf-8")
    found = read_keypoints(tmp_path / "a.csv")
    assert (found.names, np.unique(list(found.frames.values())).tolist()) == (["a b"], [1288.5])


def test_keypoints_are_matched_by_name_and_may_be_missing(tmp_path):
    (tmp_path / "a.csv").write_text("frame,name,x,y\n0,a,1,2\n0,b,3,4\n2,b,5,6\n2,a,,\n5,b,7,8\n")
    frames = read_keypoints(tmp_path / "a.csv").frames
    np.testing.assert_array_equal([frames[2], frames[5]], [[[np.nan] * 2, [5, 6]], [[np.nan] * 2, [7, 8]]])


def test_an_accent_is_the_same_however_it_is_encoded(tmp_path):
    (tmp_path / "a.csv").write_text("frame,name,x,y\n0,t\xeate,1,2\n1,te\u0302te,3,4\n", encoding="utf-8")
    found = read_keypoints(tmp_path / "a.csv")
    assert (found.names, found.frames[1].tolist()) == (["t\xeate"], [[3, 4]])


@pytest.mark.parametrize("other", ["Left eye", "left_eye", "left eye.", "\uff4ceft eye"])
def test_similar_names_are_distinct_keypoints_only_within_one_frame(tmp_path, other):
    path = tmp_path / "a.csv"
    path.write_text(f"frame,name,x,y\n0,left eye,1,2\n0,{other},3,4\n1,{other},5,6\n", encoding="utf-8")
    assert read_keypoints(path).names == ["left eye", other]
    path.write_text(f"frame,name,x,y\n0,left eye,1,2\n1,{other},5,6\n", encoding="utf-8")
    with pytest.raises(ValueError, match=r"'left eye' in frame 0 and .* in frame 1 look like one keypoint"):
        read_keypoints(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "a.csv: "),
        ("1,2\n3,4\n", "needs a header with the columns x and y"),
        ("x,y\n", "no row under its header"),
        ("x,y,x,y\n1,2,3,4\n", "several columns x"),
        ("x,y\n1,2\n\n3,four\n", "line 4: y is 'four'"),
        ("x,y\n1,inf\n", "line 2: y is 'inf'"),
        ("x,y\n1,1e200\n", "line 2: y is '1e200'"),
        ("x,y\n1,\n", "both x and y"),
        ("x,y\n1\n", "both x and y"),
        ('name,x,y\n"left\nhand",1,2\nb,3,four\n', "line 4: y is 'four'"),
        ("name,x,y\nFu\xdf,1,2\n", "is not UTF-8 text"),
        ("x,y\n1,5,2,5\n", "line 2 has more cells than the header"),
        ('x,y\n"1,234",2\n', "is ambiguous"),
        ("name,x,y\na,1,2\na,3,4\n", "'a' appears twice in frame 0"),
        ("frame,x,y\n0.5,1,2\n", "whole number"),
        ("frame,x,y\n0,1,2\n0,3,4\n1,3,4\n", "needs a column keypoint"),
    ],
)
def test_a_faulty_table_is_refused(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text, encoding="latin-1")
    with pytest.raises(ValueError, match=message):
        read_keypoints(tmp_path / "a.csv")


def test_jhmdb_counts_pixels_from_one(tmp_path):
    positions = np.arange(1.0, 91).reshape(2, 15, 3)
    savemat(tmp_path / "a.mat", {"pos_img": positions})
    found = read_keypoints(tmp_path / "a.mat")
    assert found.names[:5] == ["neck", "belly", "face", "right_shoulder", "left_shoulder"]
    assert (len(found.frames), found.frames[2][1].tolist()) == (3, [5, 50])
    for contents, message in (({"other": 1}, "no pos_img"), ({"pos_img": positions.T}, "of shape")):
        savemat(tmp_path / "a.mat", contents)
        with pytest.raises(ValueError, match=message):
            read_keypoints(tmp_path / "a.mat")
