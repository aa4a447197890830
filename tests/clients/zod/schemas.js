// Prints Zod's types as JSON schemas, each with a name and a value that Zod accepts for it.
import { z } from "zod";
import { z as z3 } from "zod/v3";
import { zodToJsonSchema } from "zod-to-json-schema";

const uuid = "9f1c2d3e-4a5b-4c6d-8e7f-0a1b2c3d4e5f";
const [cat, dog] = [{ kind: "cat", lives: 9 }, { kind: "dog", isGood: true }];

// The types that both versions of Zod spell alike.
function common(z) {
  const Cat = z.object({ kind: z.literal("cat"), lives: z.number().int().min(1).max(9) });
  const Dog = z.object({ kind: z.literal("dog"), isGood: z.boolean() });
  const Point = z.object({ x: z.number(), y: z.number() }).describe("A point.");
  const Tree = z.lazy(() => z.object({ label: z.string(), children: z.array(Tree).max(2) }));
  return {
    string: [z.string(), "a\n</parameter>\n</tool_call>"],
    length: [z.string().length(3), "abc"],
    nonempty: [z.string().trim().min(1).max(280), "a"],
    regex: [z.string().regex(/^#[0-9a-f]{6}$/), "#00ff7f"],
    "two regexes": [z.string().regex(/[a-z]/).regex(/\d/).min(4), "ab12"],
    "regex with lookaheads": [z.string().regex(/^(?=.*[A-Z])(?=.*\d)\S{4,8}$/), "aB3d"],
    "regex with a lookbehind": [z.string().regex(/(?<!a)b/), "cb"],
    "starts and ends": [z.string().startsWith("a.").endsWith("]"), "a.m]"],
    includes: [z.string().includes("at"), "cats"],
    email: [z.string().email(), "a.b@example.com"],
    "short email": [z.string().email().max(100), "first.last+tag@mail.example.com"],
    "short url": [z.string().url().max(2048), "https://example.com/a"],
    url: [z.string().url(), "https://example.com/a"],
    uuid: [z.string().uuid(), uuid],
    cuid: [z.string().cuid(), "cjld2cjxh0000qzrmn831i7rn"],
    cuid2: [z.string().cuid2(), "tz4a98xxat96iws9zmbrgj3a"],
    ulid: [z.string().ulid(), "01ARZ3NDEKTSV4RRFFQ69G5FAV"],
    nanoid: [z.string().nanoid(), "V1StGXR8_Z5jdHi6B-myT"],
    emoji: [z.string().emoji(), "🦜"],
    base64: [z.string().base64(), "aGk="],
    datetime: [z.string().datetime(), "2026-01-02T03:04:05Z"],
    "datetime with an offset": [z.string().datetime({ offset: true, precision: 3 }), "2026-01-02T03:04:05.678+01:00"],
    date: [z.string().date(), "2024-02-29"],
    duration: [z.string().duration(), "PT1H30M"],
    number: [z.number(), -1.25],
    integer: [z.number().int(), 42],
    positive: [z.number().positive().lt(1), 0.5],
    step: [z.number().min(-1).max(1).multipleOf(0.25), -0.75],
    safe: [z.number().safe(), 12],
    boolean: [z.boolean(), true],
    null: [z.null(), null],
    unknown: [z.unknown(), [{}]],
    literal: [z.literal(3), 3],
    enum: [z.enum(["a", "a b", "ü"]), "a b"],
    nativeEnum: [z.nativeEnum({ A: "a", B: 2 }), 2],
    optional: [z.string().optional(), undefined],
    nullable: [z.number().nullable(), null],
    nullish: [z.enum(["a", "b"]).nullish(), null],
    default: [z.number().default(3), 4],
    catch: [z.string().catch("x"), "y"],
    branded: [z.string().brand("Id").readonly(), "a"],
    refined: [z.string().refine((text) => text !== "no"), "yes"],
    pipe: [z.string().min(2).pipe(z.string().max(4)), "abc"],
    array: [z.array(Point).nonempty().max(3), [{ x: 1, y: 2 }]],
    tuple: [z.tuple([z.string(), z.number()]), ["a", 1]],
    "tuple with a rest": [z.tuple([z.boolean()]).rest(z.number()), [true, 1, 2]],
    object: [z.object({ from: Point, to: Point.optional() }), { from: { x: 0, y: 0 }, to: { x: 1, y: 1 } }],
    strict: [Point.strict(), { x: 1, y: 2 }],
    passthrough: [Point.passthrough(), { x: 1, y: 2, z: "more" }],
    catchall: [Point.catchall(z.boolean()), { x: 1, y: 2, z: true }],
    partial: [Point.partial(), { y: 2 }],
    extended: [Point.omit({ y: true }).extend({ name: z.string() }), { x: 1, name: "a" }],
    keyof: [Point.keyof(), "y"],
    record: [z.record(z.string(), z.number()), { a: 1, b: 2 }],
    "record with a pattern": [z.record(z.string().regex(/^[a-z]{2}$/), z.string()), { no: "hei" }],
    "record of an enum": [z.record(z.enum(["a", "b"]), z.boolean()), { a: true, b: false }],
    union: [z.union([z.string(), z.number(), z.array(z.string())]), "[1]"],
    "union of literals": [z.union([z.literal("a"), z.literal(1), z.literal(false)]), false],
    "union of objects": [z.union([Cat, Dog]), dog],
    discriminatedUnion: [z.discriminatedUnion("kind", [Cat, Dog]), cat],
    "intersection of objects": [z.intersection(Point, z.object({ name: z.string() })), { x: 1, y: 2, name: "a" }],
    "intersection of strings": [z.string().min(2).and(z.string().endsWith("s")), "cats"],
    recursive: [Tree, { label: "a", children: [{ label: "b", children: [] }] }],
  };
}

const Category = z.object({
  name: z.string(),
  get parent() {
    return Category.optional();
  },
});
const User = z.object({ name: z.string() }).meta({ id: "User", title: "A user", deprecated: true });
const onlyZod4 = {
  int32: [z.int32(), -2147483648],
  uint32: [z.uint32(), 4294967295],
  float32: [z.float32(), 0.5],
  float64: [z.float64(), 1234.5],
  guid: [z.guid(), uuid],
  uuidv4: [z.uuidv4(), uuid],
  httpUrl: [z.httpUrl(), "https://example.com"],
  hostname: [z.hostname(), "a.example.com"],
  ipv4: [z.ipv4(), "192.0.2.1"],
  ipv6: [z.ipv6(), "2001:db8::1"],
  cidrv4: [z.cidrv4(), "192.0.2.0/24"],
  cidrv6: [z.cidrv6(), "2001:db8::/32"],
  mac: [z.mac(), "00:1A:2B:3C:4D:5E"],
  e164: [z.e164(), "+15555550100"],
  hex: [z.hex(), "00ff"],
  hash: [z.hash("md5"), "d41d8cd98f00b204e9800998ecf8427e"],
  base64url: [z.base64url(), "aGk"],
  jwt: [z.jwt(), "eyJhbGciOiJIUzI1NiJ9.e30.c2ln"],
  ksuid: [z.ksuid(), "0ujtsYcgvSTl8PAuAdqWYSMnLOv"],
  xid: [z.xid(), "9m4e2mr0ui3e8a215n4g"],
  currencyCode: [z.currencyCode(), "NOK"],
  creditCard: [z.creditCard(), "4111111111111111"],
  iban: [z.iban(), "NO9386011117947"],
  time: [z.iso.time(), "03:04:05"],
  "local datetime": [z.iso.datetime({ local: true }), "2026-01-02T03:04:05"],
  lowercase: [z.string().lowercase(), "abc 1"],
  stringFormat: [z.stringFormat("ticket", /^T-\d+$/), "T-12"],
  templateLiteral: [z.templateLiteral([z.number(), z.enum(["px", "em"])]), "1.5em"],
  stringbool: [z.stringbool(), "yes"],
  file: [z.file().mime("text/plain").optional(), undefined],
  literals: [z.literal(["a", 2, null]), 2],
  never: [z.never().optional(), undefined],
  json: [z.json(), { a: [1, null, "b"] }],
  xor: [z.xor([z.string(), z.number()]), 1],
  "xor of objects": [z.xor([z.object({ a: z.string() }), z.object({ b: z.string() })]), { b: "x" }],
  "tuple with an optional item": [z.tuple([z.string(), z.number().optional()]), ["a"]],
  partialRecord: [z.partialRecord(z.enum(["a", "b"]), z.number()), { b: 1 }],
  looseRecord: [z.looseRecord(z.string().startsWith("n_"), z.number()), { n_a: 1, other: "x" }],
  getter: [Category, { name: "a", parent: { name: "b" } }],
  registered: [z.object({ author: User, reader: User.nullable() }), { author: { name: "a" }, reader: null }],
  transform: [z.string().transform((text) => text.length), "abc"],
  prefault: [z.string().prefault("a"), "b"],
};

const all = [];
function add(writer, zod, types, write) {
  for (const [name, [type, value]] of Object.entries(types)) {
    const answer = zod.object({ value: type });
    answer.parse({ value });
    all.push([`${writer} ${name}`, write(answer), { value }]);
  }
}
add("zod4", z, { ...common(z), ...onlyZod4 }, (type) => z.toJSONSchema(type, { io: "input" }));
// MCP's TypeScript SDK asks for draft 7, and writes Zod 3's types with zod-to-json-schema.
add("zod4-draft7", z, common(z), (type) => z.toJSONSchema(type, { target: "draft-7", reused: "ref" }));
add("zod3", z3, common(z3), (type) => zodToJsonSchema(type));
console.log(JSON.stringify(all));
