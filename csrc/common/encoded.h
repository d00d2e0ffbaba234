#pragma once

#include <array>
#include <charconv>
#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace myext {

template <class T>
concept Arithmetic = std::integral<T> || std::floating_point<T>;

enum class Format : uint8_t { kJson, kPickle };

// Plain data for Python to read, written without Python: a thread that reports on a stuck job cannot count on
// getting the GIL. Python's `pickletools` explains the opcodes.
template <Format kFormat>
class Encoded {
 public:
  Encoded() : bytes_(kJson ? "null" : "N") {}
  Encoded(bool truth) : bytes_(kJson ? (truth ? "true" : "false") : (truth ? "\x88" : "\x89")) {}
  template <Arithmetic Number>
  Encoded(Number number);
  Encoded(const char* text) { add_text(text); }
  Encoded(const std::string& text) { add_text(text); }
  Encoded(const std::vector<int>& numbers) : Encoded(list()) {
    for (int number : numbers) append(number);
  }

  static Encoded list(std::initializer_list<Encoded> items = {}) { return sequence('l', items); }
  static Encoded tuple(std::initializer_list<Encoded> items) { return sequence('t', items); }
  static Encoded dict(std::initializer_list<std::pair<const char*, Encoded>> fields = {}) {
    Encoded dict(kJson ? '{' : '(', kJson ? '}' : 'd');
    for (const auto& [key, value] : fields) dict.set(key, value);
    return dict;
  }

  // Of a list.
  void append(const Encoded& item) {
    separate();
    add(item);
  }
  // Of a dict that lacks the key.
  void set(std::string_view key, const Encoded& value) {
    separate();
    add_text(key);
    if (kJson) bytes_ += ':';
    add(value);
  }

  // As a whole document.
  std::string str() const { return (kJson ? "" : "\x80\x02") + bytes_ + end_ + (kJson ? "" : "."); }

 private:
  static constexpr bool kJson = kFormat == Format::kJson;

  Encoded(char start, char end) : bytes_(1, start), end_(1, end) {}
  static Encoded sequence(char opcode, std::initializer_list<Encoded> items) {
    Encoded sequence(kJson ? '[' : '(', kJson ? ']' : opcode);
    for (const Encoded& item : items) sequence.append(item);
    return sequence;
  }
  void separate() {
    if (kJson && bytes_.size() > 1) bytes_ += ',';
  }
  void add(const Encoded& item) { bytes_.append(item.bytes_).append(item.end_); }
  void add_text(std::string_view text);

  std::string bytes_;
  std::string end_;  // What closes a list or a dict.
};

using Json = Encoded<Format::kJson>;
using Pickle = Encoded<Format::kPickle>;

// For a terminal: control characters become escapes such as \x1b.
std::string printable(std::string_view text);

inline std::string two_hex_digits(unsigned char byte) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  return {kDigits[byte / 16], kDigits[byte % 16]};
}

template <Format kFormat>
template <Arithmetic Number>
Encoded<kFormat>::Encoded(Number number) {
  std::array<char, 32> digits{};
  if (!kJson) bytes_ += std::integral<Number> ? 'I' : 'F';
  bytes_.append(digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), number).ptr);
  if (!kJson) bytes_ += '\n';
}

template <Format kFormat>
void Encoded<kFormat>::add_text(std::string_view text) {
  if (kJson) {
    bytes_ += '"';
    for (const char letter : text) {
      const bool special = static_cast<unsigned char>(letter) < ' ' || letter == '"' || letter == '\\';
      bytes_ += special ? "\\u00" + two_hex_digits(letter) : std::string(1, letter);
    }
    bytes_ += '"';
  } else {
    bytes_ += 'X';
    for (int shift = 0; shift < 32; shift += 8) bytes_ += static_cast<char>(text.size() >> shift);
    bytes_ += text;
  }
}

}  // namespace myext
