from fastrnn._values import unknown_name


def test_the_nearest_name_ignores_letter_case():
    assert unknown_name("runner", "CUDNN", ["py", "cudnn", "aten"]).endswith("the nearest is 'cudnn'")
    assert unknown_name("column", "seqlength", ["seed", "seqLength"]).endswith("the nearest is 'seqLength'")
