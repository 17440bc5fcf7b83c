# Model-written chats for calibration and for draft heads, where a model's template takes tools. The model answers each.
# A parameter is [type, description], or a whole schema. A name that ends in "?" is optional.
# A turn is a user's message, or the assistant's calls with their results, as [name, arguments, result].
tools:
  search_trains:
    - Find train connections between two stations.
    - origin: [string, The station to leave from.]
      destination: [string, The station to arrive at.]
      date: {type: string, format: date, description: The day of travel.}
      max_changes?: [integer, The most changes of train. Default is 2.]
  get_forecast:
    - Get the weather forecast for a place.
    - location: [string, "The city and country, e.g. Porto, Portugal."]
      days?: [integer, "How many days ahead, from 1 to 10."]
      unit?: {type: string, enum: [celsius, fahrenheit]}
  create_event:
    - Add an event to the user's calendar.
    - title: [string, A short title.]
      start: [string, The start time in ISO 8601.]
      minutes: [integer, The duration in minutes.]
      guests?: {type: array, items: {type: string}, description: Email addresses to invite.}
  read_file:
    - Read a text file from the workspace.
    - path: [string, The path from the project's root.]
      first_line?: [integer, The line to start at.]
  write_file:
    - Create or overwrite a file in the workspace.
    - path: [string, The path from the project's root.]
      content: [string, The whole text of the file.]
  run_shell:
    - Run a shell command and return its output.
    - command: [string, The command line.]
      timeout_seconds?: [number, When to give up.]
  query_database:
    - Run a read-only SQL query on the shop's PostgreSQL database.
    - sql: [string, A SELECT statement.]
      limit?: [integer, The most rows to return.]
  web_search:
    - Search the web for recent information.
    - query: [string, What to search for.]
      language?: [string, A two-letter language code.]
  set_light:
    - Switch or dim a light in the house.
    - room: {type: string, enum: [kitchen, bedroom, hall, study]}
      is_on: [boolean, Whether the light should be on.]
      brightness?: [number, From 0.0 to 1.0.]
  place_order:
    - Order products for delivery.
    - items:
        type: array
        items: {type: object, properties: {sku: {type: string}, quantity: {type: integer}}, required: [sku, quantity]}
      address:
        type: object
        properties: {street: {type: string}, city: {type: string}, postcode: {type: string}}
      express?: [boolean, Whether to deliver the next day.]
  track_parcel:
    - Return where a parcel is now.
    - tracking_number: [string, The carrier's tracking number.]
  mix_dilution:
    - Work out how much stock solution is needed for a dilution.
    - stock_molarity: [number, The stock's concentration in mol/L.]
      target_molarity: [number, The wanted concentration in mol/L.]
      volume_ml: [number, The final volume in millilitres.]
  beam_deflection:
    - Compute how far a loaded beam bends.
    - span_m: [number, The length between supports in metres.]
      load_kn: [number, The load in kilonewtons.]
      material?: [string, "The beam's material. Default is 'steel'."]
  plot_series:
    - Draw a chart of some numbers.
    - values: {type: array, items: {type: number}, description: The data points in order.}
      kind: {type: string, enum: [line, bar, scatter]}
      title?: [string, Shown above the chart.]
  open_ticket:
    - Open a ticket in the issue tracker.
    - summary: [string, One line that says what is wrong.]
      priority: {type: string, enum: [low, normal, high, urgent]}
      labels?: {type: array, items: {type: string}}
  translate_text:
    - Translate a text.
    - text: [string, The text to translate.]
      target_language: [string, The language to translate into.]
  library_lookup:
    - Look a book up in the library's catalogue.
    - title?: [string, All or part of the title.]
      author?: [string, The author's name.]
      published_after?: [integer, The earliest year.]
  current_time:
    - Return the date and time now.
    - {}

chats:
  - tools: [search_trains]
    turns:
      - I need a train from Leeds to Edinburgh on 14 May 2031, direct only.
      - [[search_trains, {origin: Leeds, destination: Edinburgh, date: "2031-05-14", max_changes: 0}, [{departs: "07:10", price: 48.5}]]]
      - And back on the 17th, and also from York to Durham on the 18th.
  - tools: [get_forecast, current_time]
    turns:
      - Quel temps fera-t-il à Nantes et à Genève pendant les trois prochains jours ?
  - tools: [create_event, current_time]
    turns:
      - Trag mir morgen um 9 Uhr einen Zahnarzttermin ein, eine Dreiviertelstunde.
      - [[current_time, {}, "2030-02-11T16:42:07+01:00"]]
  - tools: [read_file, write_file, run_shell]
    turns:
      - The test for the parser fails. Have a look at src/parse.py and fix it.
      - [[read_file, {path: src/parse.py}, "def parse_pair(line):\n    key, value = line.split('=')\n    return key.strip, value.strip()\n"]]
  - tools: [query_database]
    turns:
      - Which five customers spent the most in 2029? The tables are customers(id, name) and orders(customer_id, total, placed_at).
  - tools: [set_light]
    turns:
      - Apaga la luz de la cocina y pon la del dormitorio al treinta por ciento.
      - [[set_light, {room: kitchen, is_on: false}, ok], [set_light, {room: bedroom, is_on: true, brightness: 0.3}, ok]]
      - Ahora enciende el pasillo y el estudio.
  - tools: [place_order, track_parcel]
    turns:
      - Order two of KB-4410 and one MS-77 to 12 Quarry Lane, Bristol BS8 4TT. I need them tomorrow.
  - tools: [track_parcel, web_search]
    turns:
      - 我的包裹到哪里了？单号是 SF1048827731。
      - [[track_parcel, {tracking_number: SF1048827731}, {status: 运输中, city: 武汉, eta_days: 2}]]
  - tools: [mix_dilution]
    turns:
      - From a 2.5 M stock I want 250 mL at 0.1 M, 40 mL at 0.75 M and one litre at 0.02 M. How much stock for each?
  - tools: [beam_deflection, mix_dilution, plot_series]
    turns:
      - How much does an oak beam of 4.2 metres sag under 18 kN?
      - [[beam_deflection, {span_m: 4.2, load_kn: 18, material: oak}, {deflection_mm: 11.7}]]
      - Try steel over 6 m and over 7.5 m with the same load.
  - tools: [plot_series]
    turns:
      - "月ごとの売上を棒グラフにしてください: 120, 135, 98, 160, 171.5"
  - tools: [open_ticket, web_search]
    turns:
      - Checkout has been returning a 502 for all mobile users since noon. File it, tagged payments and outage.
  - tools: [translate_text, web_search]
    turns:
      - Переведи «Поезд опаздывает на двадцать минут» на итальянский и на турецкий.
  - tools: [library_lookup]
    turns:
      - Vocês têm algum livro da Clarice Lispector publicado depois de 1970?
  - tools: [write_file]
    turns:
      - Write a small Go program, main.go, that prints the lines of standard input in reverse order.
  - tools: [run_shell, get_forecast]
    turns:
      - Thanks, that is all for today. By the way, what does the sticky bit do on a directory?
  - tools: [web_search, library_lookup]
    turns:
      - Find out who designed the Millau Viaduct, and see whether we hold any books by Henry Petroski.
  - tools: [get_forecast]
    turns:
      - Is it going to freeze in Duluth this week? I think in Fahrenheit.
  - turns:
      - "Extract the people as a JSON array with name, age and city: Ilse, 34, moved to Graz; her brother Tomas, 29, still lives in Brno."
  - turns:
      - Gib eine package.json für ein kleines TypeScript-Projekt mit Tests aus, nur das JSON.
  - turns:
      - 用 Rust 写一个函数，统计字符串中每个单词出现的次数。
  - turns:
      - Escribe una clase de Java que represente una cuenta bancaria, con depósito y retiro.
