// The names and places of a kernel's arguments, by which `launches.py` fills them in.
#pragma once

#include <sstream>
#include <string>
#include <type_traits>

#include "../formats/form.h"

// Lists a struct's arguments. Of `a.b`, the name is `b`.
#define FNX_FIELDS(...)                    \
  template <class Use>                     \
  void with_fields(const Use& use) const { \
    use(#__VA_ARGS__, __VA_ARGS__);        \
  }

namespace fnx::cuda {

// As JSON: an object for a struct, a list for an array, and for anything else "OFFSET CODE", with
// the code of Python's `struct`.
template <class Field>
std::string layout_of(const Field& field, const void* start) {
  std::string items;
  if constexpr (std::is_array_v<Field>) {
    for (const auto& each : field) items += "," + layout_of(each, start);
    return "[" + items.substr(1) + "]";
  } else if constexpr (std::is_class_v<Field> && !std::is_same_v<Field, Form>) {
    field.with_fields([&](const char* listed, const auto&... members) {
      std::istringstream names(listed);
      for (const std::string& layout : {layout_of(members, start)...}) {
        std::string name;
        std::getline(names, name, ',');
        items += ",\"" + name.substr(name.find_last_of(" .") + 1) + "\":" + layout;
      }
    });
    return "{" + items.substr(1) + "}";
  } else {
    const auto offset = reinterpret_cast<const char*>(&field) - static_cast<const char*>(start);
    const std::string code = std::is_class_v<Field>            ? std::to_string(sizeof field) + "s"
                             : std::is_pointer_v<Field>        ? "P"
                             : std::is_floating_point_v<Field> ? "f"
                             : sizeof field == 8               ? "q"
                                                               : "i";
    return "\"" + std::to_string(offset) + " " + code + "\"";
  }
}

}  // namespace fnx::cuda
