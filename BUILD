# A thin Bazel view of the package. Its dependencies come from the active Python environment, as
# pyproject.toml lists them. It uses the Python rules built into Bazel 7, where it has been checked
# with `bazel query` and not built.

py_library(
    name = "library",
    # The links in jaxrl4llm/ bring in models/, sharding/, rollout/ and configs/.
    srcs = glob(["jaxrl4llm/**/*.py"]),
    data = glob(["jaxrl4llm/configs/**/*.gin", "jaxrl4llm/reporting/page.*"]),
    visibility = ["//visibility:public"],
)

py_binary(
    name = "cli",
    srcs = ["jaxrl4llm/__main__.py"],
    legacy_create_init = False,
    main = "jaxrl4llm/__main__.py",
    deps = [":library"],
)
