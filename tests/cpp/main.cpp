#include "harness.h"

int main(int argc, char** argv) {
  CHECK(argc == 2);
  myext::testing::tests().at(argv[1])();
}
