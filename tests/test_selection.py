"""The default run leaves cases out, but no test."""


def test_each_function_that_needs_no_gpu_and_no_download_has_a_default_case(functions_left_out):
    assert functions_left_out == set()
