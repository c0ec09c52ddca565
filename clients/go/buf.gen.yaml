# Run by `make client-stubs`, from the repository's root.
version: v2
clean: true
managed:
  enabled: true
  override:
    - file_option: go_package
      path: rolltap/v1
      value: rolltap/rolltapv1
plugins:
  - local: protoc-gen-go
    out: clients/go/rolltapv1
    opt: module=rolltap/rolltapv1
  - local: protoc-gen-go-grpc
    out: clients/go/rolltapv1
    opt: module=rolltap/rolltapv1
