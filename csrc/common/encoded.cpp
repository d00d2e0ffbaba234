#include "common/encoded.h"

namespace myext {

std::string printable(std::string_view text) {
  std::string out;
  for (const unsigned char byte : text) {
    const bool upper_control = out.ends_with('\xc2') && byte < 0xa0;  // U+0080 to U+009F in UTF-8.
    if (upper_control) out.pop_back();
    const bool control = upper_control || byte < ' ' || byte == 0x7f;
    out += control ? "\\x" + two_hex_digits(byte) : std::string(1, static_cast<char>(byte));
  }
  return out;
}

}  // namespace myext
